"""The calls that reach every kernel, for ``compiler.record``. No kernel runs, so the values do not matter."""

import functools
from itertools import product
from typing import NamedTuple

import torch

from seqmix.ops import backends
from seqmix.ops.conv.api import short_convolutions
from seqmix.ops.gates.api import delta_gates
from seqmix.testing import accuracy
from seqmix.testing.cases import _matmul_precision
from tests.kernels import decoding

# "tf32" is float32 with TF32 allowed.
PRECISIONS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "tf32": torch.float32,
}

# Enough for every kernel of PaTH's tree, and for the delta rule to split a sequence.
_LENGTH = 4096


class Call(NamedTuple):
    op: str  # in ``accuracy.MIXING_OPS`` or ``_ON_SLICES``, "short_convolution", "rms_norm" or "decode"
    precision: str
    key_size: int
    value_size: int
    full: bool  # with every option: a gate, grouped heads, packing, pruning, sinks, a cap, rollback and so on
    sequences: int = 1  # that share the tokens

    def __call__(self):
        dtype = PRECISIONS[self.precision]
        with _matmul_precision("tf32" if self.precision == "tf32" else "ieee"):
            if self.op == "decode":
                decoding.exercise(dtype, self.key_size, self.full)
                return
            if self.op in _ON_SLICES:
                outputs = _ON_SLICES[self.op](self.key_size, self.full, dtype)
                torch.autograd.backward(outputs, [y.detach() for y in outputs])
                return
            layout = _layout(self.op, self.key_size, self.value_size, self.full, dtype)
            leaves = {name: torch.empty_like(x, device="cpu").requires_grad_() for name, x in layout.items()}
            if self.sequences > 1 and not self.full:
                leaves = {name: x.view(self.sequences, -1, *x.shape[2:]) for name, x in leaves.items()}
            results = accuracy.call(self.op, leaves, backend="triton", **self._options())
            outputs = [y for name, y in results.items() if name != "state"]
            torch.autograd.backward(outputs, [y.detach() for y in outputs])

    def _options(self):
        if not self.full or self.op == "rms_norm":
            return {}
        options = {"cu_seqlens": torch.linspace(0, _LENGTH, self.sequences + 1, dtype=torch.int32)}
        if self.op in accuracy.LINEAR_OPS:
            return options | {"normalize_qk": True}
        if self.op == "short_convolution":
            return options | {"unit_length": True}
        return options | {"prune": True, "sinks": torch.zeros(2), "softcap": 30.0, "return_lse": True}


def _slices(dtype, *sizes):
    return torch.empty(1, _LENGTH, sum(sizes), dtype=dtype, requires_grad=True).split(sizes, 2)


def _convolutions(size, full, dtype):
    """Of q, k and v. ``full`` has float32 weights, biases and packing."""
    operands = []
    for x in _slices(dtype, 2 * size, 2 * size, 4 * size):
        weight = torch.empty(x.shape[2], 1, 4, dtype=torch.float32 if full else dtype)
        operands.append((x.unflatten(2, (-1, size)), weight, torch.empty(x.shape[2]) if full else None))
    cu_seqlens = torch.tensor([0, _LENGTH], dtype=torch.int32) if full else None
    return short_convolutions(operands, cu_seqlens=cu_seqlens, backend="triton")


def _gates(size, full, dtype):
    """``full`` has a decay for each channel."""
    b, a = _slices(dtype, 16, 16 * size if full else 16)
    return delta_gates(
        b, a, torch.empty(16, dtype=dtype), torch.empty(a.shape[2], dtype=dtype), backend="triton"
    )


# The steps that read slices of a layer's joint projection.
_ON_SLICES = {"short_convolutions": _convolutions, "delta_gates": _gates}


def every_call(precision, full):
    """Every op at every pair of padded head sizes, the narrowest first."""
    sizes = 64, 128, 256
    # GLA's kernels hold less than KDA's, and the forms differ in too little to need both sets of options.
    ops = *accuracy.OPS, *(("gated_deltanet2", "mamba2") if full else ("kda",))
    shapes = [
        (op, *pair)
        for op in ops
        for pair in product(sizes, sizes)
        if max(pair) <= backends.HEAD_LIMITS[accuracy.LINEAR_OPS.get(op, op)]
    ]
    shapes += [("decode", size, size) for size in sizes]
    # These two need the most memory in float32: at 1024 channels with their pipelines, and at their limit.
    widths = (128, 1024, backends._FUSED_LIMIT) if precision == "float32" else (128,)
    shapes += [(op, size, size) for op in ("short_convolution", "rms_norm") for size in widths]
    shapes += [(op, 128, 128) for op in _ON_SLICES]
    calls = [Call(op, precision, *pair, full) for op, *pair in shapes]
    if precision == "bfloat16":  # Enough sequences to fill the GPU take wider scans than one does.
        calls.append(Call("delta_rule", precision, 128, 128, full, sequences=128))
    return calls


@functools.cache
def _layout(op, key_size, value_size, full, dtype):
    """The shapes and dtypes of the inputs, as meta tensors."""
    if op in accuracy.LAYER_OPS:
        gated = full and op == "rms_norm"
        inputs = accuracy.make_layer_op_inputs(op, (1, 1, 2, key_size), gated=gated, dtype=dtype)
    else:
        sizes = {"key_size": key_size, "value_size": value_size, "groups": 1 + full}
        gated = full or op in accuracy.CHANNEL_GATED
        inputs = accuracy.make_inputs(op, length=1, gated=gated, dtype=dtype, **sizes)
    return {
        name: x.to("meta") if name == "weight" else x.to("meta").expand(1, _LENGTH, *x.shape[2:])
        for name, x in inputs.items()
    }
