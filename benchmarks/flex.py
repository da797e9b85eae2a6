"""Plain attention with sinks or a soft cap, beside compiled FlexAttention.

Forward plus backward in bf16, at 8 x 4096 with 16 heads of 128. Both sides are checked against float64 first.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from benchmarks.harness import timing
from benchmarks.harness.parts import exit_status, run_parts, start
from benchmarks.harness.results import Record
from benchmarks.report import FOLDER, machine_line, markdown_table
from seqmix import ops
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors

BATCH, LENGTH, HEADS, SOFTCAP = 8, 4096, 16, 30.0
OPTIONS = ("sinks", "softcap")
CUDA = torch.device("cuda")


def _ours(inputs: Tensors, backend: str = "auto") -> Tensors:
    softcap = None if "sinks" in inputs else SOFTCAP
    return {"out": ops.attention(**inputs, softcap=softcap, backend=backend)}


def _flex() -> Callable[[Tensors], Tensors]:
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, device=CUDA)

    def capped(logit: Tensor, *indices: Tensor) -> Tensor:
        return SOFTCAP * torch.tanh(logit / SOFTCAP)

    @torch.compile(dynamic=False)
    def attend(inputs: Tensors) -> Tensors:
        q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
        if "sinks" not in inputs:
            return {"out": flex_attention(q, k, v, capped, causal).transpose(1, 2)}
        out, aux = flex_attention(q, k, v, block_mask=causal, return_aux=AuxRequest(lse=True))
        kept = (aux.lse - inputs["sinks"][:, None]).sigmoid()
        return {"out": (out * kept[..., None]).to(v.dtype).transpose(1, 2)}

    return attend


def compare(option: str) -> Record:
    shape = {"batch": BATCH, "length": LENGTH, "heads": HEADS, "key_size": 128}
    inputs = accuracy.make_inputs("attention", **shape, dtype=torch.bfloat16, device=CUDA)
    upstream = {"out": torch.randn_like(inputs["v"])}

    def sample(tensors: Tensors) -> Tensors:
        return {name: x[-1:, :, -1:] for name, x in tensors.items() if x.ndim == 4}

    exact_inputs = {name: x.double() for name, x in sample(inputs).items()}
    if option == "sinks":
        inputs["sinks"] = torch.linspace(0, 5, HEADS, device=CUDA)
        exact_inputs["sinks"] = inputs["sinks"][-1:].double()
    exact = sample(accuracy.differentiate(partial(_ours, backend="torch"), exact_inputs, sample(upstream))[0])

    figures = {}
    for side, attend in ("seqmix", _ours), ("flex", _flex()):
        call = partial(accuracy.differentiate, attend, inputs, upstream)
        errors = accuracy.errors(sample(call()[0]), exact, sample(upstream))
        if missed := accuracy.over_budget(errors, "attention", "random", torch.bfloat16):
            raise ArithmeticError(f"{side} is over budget: {missed}")
        figures[side] = {"errors": errors, **timing.cost(call, CUDA)}
    return figures


def page(run: Record) -> str:
    lines = [["option", "seqmix ms", "FlexAttention ms", "FlexAttention/seqmix"]]
    for option, part in run["parts"].items():
        if part["status"] == "ok":
            ours, flex = part["seqmix"]["ms"], part["flex"]["ms"]
            lines.append([f"`{option}`", *(f"{x:.2f}" for x in (ours, flex, flex / ours))])
    return f"{machine_line(run)}\n\n{markdown_table(lines)}\n"


def main(argv: Sequence[str] | None = None) -> int:
    chosen, run, destination = start("flex", __doc__, OPTIONS, argv)
    run_parts({option: partial(compare, option) for option in chosen}, run, destination, timeout=300)
    (FOLDER / "flex.md").write_text(page(run))
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
