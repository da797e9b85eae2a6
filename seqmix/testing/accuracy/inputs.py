"""Seeded inputs, in families that keep long-range faults in sight."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import working_dtype
from seqmix.testing.accuracy.calls import LAYER_OPS, LINEAR_OPS, MIXING_OPS, Tensors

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

# The ops whose gate has a number for each key channel.
CHANNEL_GATED = ("kda", "gated_deltanet2", "gla")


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
    mixed_gates: bool = False,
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
    Where each key channel has a gate, ``mixed_gates`` makes three in four steep, very steep or at times
    ``-inf``. Gated DeltaNet 2 erases along ``beta k``, with each channel weakened by up to a tenth.
    ``dtype`` is that of q, k, v and erase; the rest is float32, or float64 beside float64.
    """
    if op not in MIXING_OPS:
        raise ValueError(f"op must be one of {', '.join(MIXING_OPS)}, got {op!r}")
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {', '.join(FAMILIES)}, got {family!r}")
    generator = torch.Generator(device).manual_seed(seed)
    like: dict[str, Any] = {"dtype": working_dtype(dtype), "device": device}
    all_heads, value_size = heads * groups, value_size or key_size

    def normal(heads: int, size: int) -> Tensor:
        return torch.randn(batch, length, heads, size, generator=generator, **like).to(dtype)

    def uniform(*sizes: int) -> Tensor:
        return torch.rand(batch, length, *sizes, generator=generator, **like)

    directions = _directions(family, (batch, length, heads, key_size), generator, like["dtype"])
    if op not in LINEAR_OPS:
        q, k, v = normal(all_heads, key_size), normal(heads, key_size), normal(heads, value_size)
        inputs = {"q": q, "k": k, "v": v, "w": directions}
    else:
        inputs = {"q": normal(heads, key_size), "k": directions.to(dtype), "v": normal(all_heads, value_size)}
    low, high = _BETA_RANGES[family]
    inputs["beta"] = (low + (high - low) * uniform(inputs["v"].shape[2])) / (2 if halve_beta else 1)
    if gated:
        rate = torch.linspace(math.log(rates[0]), math.log(rates[1]), all_heads, **like).exp()
        if op in CHANNEL_GATED:
            draw = uniform(all_heads, key_size)
            inputs["g"] = g = -rate[:, None] * draw
            if mixed_gates:
                g[..., 1::4], g[..., 2::4] = -2 * draw[..., 1::4], -60 * draw[..., 2::4]
                g[..., 3::4].masked_fill_(draw[..., 3::4] < 0.03, -math.inf)
        else:
            inputs["g"] = -rate * uniform(all_heads)
    if op == "gated_deltanet2":
        erase = inputs["beta"][..., None] * directions.repeat_interleave(groups, dim=2)
        inputs["erase"] = (erase * (1 - 0.1 * uniform(all_heads, key_size))).to(dtype)
    if LINEAR_OPS.get(op) == "linear_attention":
        del inputs["beta"]
    if op == "attention":
        del inputs["w"], inputs["beta"]
    return inputs


def make_layer_op_inputs(
    step: str,
    shape: tuple[int, int, int, int],
    *,
    width: int = 4,
    gated: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Tensors:
    """Random tensor arguments for one of ``LAYER_OPS``, by name. ``shape`` is that of x, ``[B, T, H, D]``."""
    if step not in LAYER_OPS:
        raise ValueError(f"step must be one of {', '.join(LAYER_OPS)}, got {step!r}")
    generator = torch.Generator(device).manual_seed(0)
    weight = shape[-1:] if step == "rms_norm" else (shape[2] * shape[3], 1, width)
    shapes: dict[str, tuple[int, ...]] = {"x": shape}
    if step == "delta_gates":
        decays = shape[2] * (shape[3] if gated else 1)
        shapes = {"b": shape[:3], "a": (*shape[:2], decays), "A_log": shape[2:3], "dt_bias": (decays,)}
    elif step != "rotation":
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
