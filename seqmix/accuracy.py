"""How the ops' accuracy is judged: hard inputs, one error measure, and a budget for each result.

    error = |x - exact| / |exact|    (Frobenius)

where ``exact`` is the float64 recurrence on the same rounded inputs. Results are named ``out``, ``state``,
and ``dq``, ``dbeta``, ``dinitial_state`` and so on for the gradients::

    inputs = make_inputs("path_attention", "vocab", length=2048, dtype=torch.bfloat16, device="cuda")
    assert not over_budget(measure("path_attention", inputs), "path_attention", "vocab", torch.bfloat16)
"""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix import ops
from seqmix.ops.backends import working_dtype
from seqmix.ops.convolution import short_convolution
from seqmix.ops.norm import rms_norm
from seqmix.ops.rotation import rotate

OPS = ("path_attention", "delta_rule", "attention")
# What the layers do before and after those. Their plain PyTorch form is also their reference.
STEPS: dict[str, Callable[..., Tensor]] = {
    "short_convolution": short_convolution,
    "rms_norm": rms_norm,
    "rotation": rotate,
}

# Random reflections shrink old keys to nothing within a few hundred tokens, and so hide long-range faults.
# The other families keep them alive. Each has its own directions and this range of beta.
_BETA_RANGES = {
    "random": (0.0, 2.0),
    "reflect": (2.0, 2.0),
    "subspace": (0.0, 2.0),
    "vocab": (1.98, 2.0),
    "aligned": (1.9, 2.0),
    "repeat": (2.0, 2.0),
}
FAMILIES = tuple(_BETA_RANGES)

# The budget of a result that need only be finite.
FINITE = sys.float_info.max

# Strong decay makes a head's exact gate gradient nearly 0. It is then judged against this share of the size
# that it has under weak decay.
_GATE_FLOOR = 1e-2

Tensors = dict[str, Tensor]


def make_inputs(
    op: str,
    family: str = "random",
    *,
    batch: int = 1,
    length: int,
    heads: int = 1,
    groups: int = 1,
    key_size: int = 64,
    value_size: int | None = None,
    gated: bool = False,
    rates: tuple[float, float] = (1e-4, 1.0),
    halve_beta: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    seed: int = 0,
) -> Tensors:
    """The tensor arguments of ``op``, by name.

    ``family`` describes ``w`` and ``beta`` for PaTH, ``k`` and ``beta`` for the delta rule; the rest is
    normal. ``heads`` counts key heads, each shared by ``groups`` query heads (value heads for delta).
    The gate is ``-rate * uniform``, with rates log-spaced over the heads from one of ``rates`` to the other.
    ``dtype`` is that of q, k and v; the rest is float32, or float64 beside float64.
    """
    if op not in OPS:
        raise ValueError(f"op must be one of {', '.join(OPS)}, got {op!r}")
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, got {family!r}")
    generator = torch.Generator(device).manual_seed(seed)
    like: dict[str, Any] = {"dtype": working_dtype(dtype), "device": device}
    all_heads, value_size = heads * groups, value_size or key_size

    def normal(heads: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, generator=generator, **like).to(dtype)

    def uniform(heads: int) -> Tensor:
        return torch.rand(batch, length, heads, generator=generator, **like)

    directions = _directions(family, (batch, length, heads, key_size), generator, like["dtype"])
    if op != "delta_rule":
        q, k, v = normal(all_heads, key_size), normal(heads, key_size), normal(heads, value_size)
        inputs = {"q": q, "k": k, "v": v, "w": directions}
    else:
        inputs = {"q": normal(heads, key_size), "k": directions.to(dtype), "v": normal(all_heads, value_size)}
    low, high = _BETA_RANGES[family]
    inputs["beta"] = (low + (high - low) * uniform(inputs["v"].shape[2])) / (2 if halve_beta else 1)
    if gated:
        rate = torch.linspace(math.log(rates[0]), math.log(rates[1]), all_heads, **like).exp()
        inputs["g"] = -rate * uniform(all_heads)
    if op == "attention":
        del inputs["w"], inputs["beta"]
    return inputs


def make_step_inputs(
    step: str,
    shape: tuple[int, int, int, int],
    *,
    width: int = 4,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Tensors:
    """Normal tensor arguments for one of ``STEPS``, by name, with an ``x`` of ``shape``, ``[B, T, H, D]``."""
    if step not in STEPS:
        raise ValueError(f"step must be one of {', '.join(STEPS)}, got {step!r}")
    generator = torch.Generator(device).manual_seed(0)
    weight = shape[-1:] if step == "rms_norm" else (shape[2] * shape[3], 1, width)
    shapes: dict[str, tuple[int, ...]] = {"x": shape}
    if step != "rotation":
        shapes |= {"weight": weight} | ({"gate": shape} if gated else {})
    elif gated:
        shapes["stream"] = *shape[:3], shape[3] // 2 * 2
    return {
        name: torch.randn(size, generator=generator, dtype=dtype, device=device)
        for name, size in shapes.items()
    }


def _directions(
    family: str, shape: tuple[int, int, int, int], generator: torch.Generator, dtype: torch.dtype
) -> Tensor:
    """Unit vectors, ``[B, T, H, K]``."""
    batch, length, heads, size = shape
    device = generator.device
    noise = torch.randn(shape, generator=generator, dtype=dtype, device=device)
    fixed = torch.randn(batch, 5, heads, size, generator=generator, dtype=dtype, device=device)
    if family == "subspace":
        noise[..., 4:] = 0
    elif family == "vocab":
        choice = torch.randint(5, (batch, length, heads, 1), generator=generator, device=device)
        noise = fixed.gather(1, choice.expand(shape))
    elif family == "aligned":
        noise = fixed[:, :1] + 0.1 * noise
    elif family == "repeat":
        noise = fixed[:, :1].expand(shape)
    return F.normalize(noise, dim=-1).contiguous()


def call(op: str, inputs: Mapping[str, Tensor], **options: Any) -> Tensors:
    """Run ``op`` forward: ``out``, and ``state`` for the delta rule."""
    arguments: dict[str, Any] = {**inputs, **options}
    if op in STEPS:
        return {"out": STEPS[op](**arguments)}
    if op != "delta_rule":
        return {"out": getattr(ops, op)(**arguments)}
    out, state = ops.delta_rule(**{"output_final_state": True, **arguments})
    return {"out": out} if state is None else {"out": out, "state": state}


def differentiate(
    function: Callable[[Tensors], Tensors],
    inputs: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor] | None = None,
) -> tuple[Tensors, Tensors]:
    """The results of ``function`` together with every input's gradient, and the upstream gradients used.

    ``upstream`` holds the gradient of each result that enters the loss. By default all do, with seeded
    normal gradients.
    """
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(leaves)
    if upstream is None:
        generator = torch.Generator(results["out"].device).manual_seed(2**31)
        upstream = {
            name: torch.randn(y.shape, generator=generator, dtype=y.dtype, device=y.device)
            for name, y in results.items()
        }
    gradients = torch.autograd.grad(
        [results[name] for name in upstream],
        list(leaves.values()),
        [dy.to(results[name].dtype) for name, dy in upstream.items()],
        materialize_grads=True,
    )
    results |= {f"d{name}": dx for name, dx in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}, dict(upstream)


def exact_results(
    op: str,
    inputs: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor],
    judge: str = "reference",
    **options: Any,
) -> Tensors:
    """The results and gradients in float64 on the backend ``judge``: by default, the recurrence."""
    options = {**options, "backend": judge}
    wide = {name: x.double() for name, x in inputs.items()}
    return differentiate(lambda leaves: call(op, leaves, **options), wide, upstream)[0]


def measure(
    op: str, inputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor] | None = None, **options: Any
) -> dict[str, float]:
    """Run ``op`` forward and backward with these keyword options, and give the error of every result."""
    results, upstream = differentiate(lambda leaves: call(op, leaves, **options), inputs, upstream)
    return errors(results, exact_results(op, inputs, upstream, **options), upstream)


def relative_error(x: Tensor, exact: Tensor, floor: float = 0.0) -> float:
    """``|x - exact| / max(|exact|, floor)``. It is infinite if either holds a NaN or an infinity."""
    if x.shape != exact.shape:
        raise ValueError(f"x must have the shape of exact, {list(exact.shape)}, got {list(x.shape)}")
    distance, size = _norm(x.double() - exact.double()), max(_norm(exact), floor)
    if distance == 0:
        return 0.0
    return distance / size if math.isfinite(distance) and size > 0 else math.inf


def errors(
    results: Mapping[str, Tensor], exact: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
) -> dict[str, float]:
    """The error of each of ``results``. That of ``dg`` is the worst head's.

    A gradient that is exactly 0, as ``dq`` is where each query sees one key, has no size of its own and is
    judged against the size that gradients usually have.
    """

    def usual_size(head: int | slice) -> float:
        """``|dy| rms(y)``, summed over the results in the loss."""
        size = 0.0
        for name, dy in upstream.items():
            index = (slice(None), slice(None), head) if name == "out" else (slice(None), head)
            y = exact[name][index]
            size += _norm(dy[index]) * _norm(y) / math.sqrt(max(y.numel(), 1))
        return size

    def error(name: str, x: Tensor) -> float:
        if name == "dg":
            return max(
                relative_error(x[..., head], exact[name][..., head], _GATE_FLOOR * usual_size(head))
                for head in range(x.shape[-1])
            )
        vanishes = name.startswith("d") and not exact[name].any()
        return relative_error(x, exact[name], usual_size(slice(None)) if vanishes else 0.0)

    return {name: error(name, x) for name, x in results.items()}


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.float64).item()


def budget(op: str, name: str, family: str, dtype: torch.dtype, *, halve_beta: bool = False) -> float:
    """The largest error allowed in result ``name``, for q, k and v of ``dtype``.

    The 16-bit budgets are set for bfloat16 at 2048 tokens and head sizes 64 and 128. The float32 ones need
    torch's matmul precision at ``"highest"``.
    """
    if dtype == torch.float64:
        usual, on_repeat = 1e-9, 1e-9
    elif dtype == torch.float32:
        usual, on_repeat = 1e-4, 2e-3
    elif op in STEPS:
        usual = on_repeat = torch.finfo(dtype).eps
    elif op == "delta_rule":
        usual, on_repeat = (1e-2, 3e-2) if halve_beta else (4e-2, FINITE)
        if name not in ("out", "state"):
            usual, on_repeat = 3 * usual, min(3 * on_repeat, FINITE)
        if name == "dg" and halve_beta:
            # One key with beta = 1 erases all that a gate could fade, so the exact gradient is nearly 0 under
            # any decay. bfloat16 cannot resolve the floor there; the error is held against the usual size.
            on_repeat /= _GATE_FLOOR
    elif name == "out":
        usual, on_repeat = 5e-3, 1e-2
    elif name in ("dq", "dk", "dv"):
        usual, on_repeat = 1.2e-2, 3e-2
    elif name == "dg":
        usual, on_repeat = 5e-2, 5e-2
    else:
        usual, on_repeat = 5e-2, FINITE
    return on_repeat if family == "repeat" and op != "attention" else usual


def over_budget(
    measured: Mapping[str, float], op: str, family: str, dtype: torch.dtype, *, halve_beta: bool = False
) -> dict[str, tuple[float, float]]:
    """``(error, budget)`` for each result that misses its budget; empty if all is well."""
    allowed = {name: budget(op, name, family, dtype, halve_beta=halve_beta) for name in measured}
    return {name: (error, allowed[name]) for name, error in measured.items() if not error <= allowed[name]}
