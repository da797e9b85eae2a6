"""`fla:NAME`: flash-linear-attention's recurrent layers behind seqmix's interface.

The wrapped layer never sees padding, an empty document or a mask, which its kin each treat in their own way.
It gets dense rows of one length, or documents that fill a packed row exactly.
"""

import importlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import CachedContext, MixContext
from seqmix.layers.options import REQUIRED, signature_options
from seqmix.layers.precision import narrow
from seqmix.ops.checks import Shapes
from seqmix.ops.state import DecodeMetadata


class Wrapped(NamedTuple):
    """A layer whose whole state has a fixed size, has the batch first, and holds no position."""

    module: str
    class_name: str
    packs: bool = True  # whether it reads `cu_seqlens`, where it might drop the keyword in silence
    one_token_steps: bool = False  # whether it continues from a state by single tokens only


LAYERS = {
    "comba": Wrapped("comba", "Comba"),
    "gated_deltanet": Wrapped("gated_deltanet", "GatedDeltaNet"),
    "gdn2": Wrapped("gdn2", "GatedDeltaNet2"),
    "gla": Wrapped("gla", "GatedLinearAttention"),
    "gsa": Wrapped("gsa", "GatedSlotAttention"),
    "kda": Wrapped("kda", "KimiDeltaAttention"),
    "mamba2": Wrapped("mamba2", "Mamba2", packs=False, one_token_steps=True),
}

# These follow from `head_dim`, as a share of `hidden_size`.
_EXPANSIONS = ("expand", "expand_k")
# One `mode` ignores `cu_seqlens`, and Mamba2's fast decoding ignores `dt_limit`. Its `backend` is not ours.
_WITHHELD = (*_EXPANSIONS, "mode", "dt_limit", "backend", "layer_idx")
_COMMON = {
    "hidden_size": REQUIRED,
    "num_heads": REQUIRED,
    "head_dim": None,
    "backend": "auto",
    "device": None,
    "dtype": None,
}


def layer_options(name: str) -> dict[str, Any]:
    """Map each option of `fla:name` to its default: those of every type, then the wrapped layer's own."""
    own = signature_options(_layer_class(name)).items()
    return _COMMON | {key: default for key, default in own if key not in (*_COMMON, *_WITHHELD)}


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"fla.layers.{LAYERS[name].module}")
    except ModuleNotFoundError as error:
        message = f'fla:{name} needs the fla extra: pip install "seqmix[fla]" ({error})'
        raise ModuleNotFoundError(message, name=error.name) from error


def _layer_class(name: str) -> type[nn.Module]:
    return getattr(_module(name), LAYERS[name].class_name)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda


class FlaLayer(SequenceMixer):
    """One of `LAYERS`, held as `layer`. `seqmix.build` makes it, and has checked the options' names."""

    def __init__(
        self,
        name: str,
        hidden_size: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, head_dim=head_dim, backend=backend)
        self._name, self._options = name, options
        self._label = f"fla:{name}"
        self._basic_cache = self._label  # see `cache.basic_cache_type`
        if backend not in ("auto", "triton"):
            raise ValueError(f"backend must be 'auto' or 'triton' for {self._label}, got {backend!r}")
        self.layer = self._new_layer(device).to(dtype).eval()
        self._exempt = [key for key, p in self.layer.named_parameters() if vars(p).get("_no_weight_decay")]

    def _derived_settings(self) -> dict[str, Any]:
        defaults = layer_options(self._name)
        options = {name: value for name, value in self._options.items() if value != defaults.get(name)}
        return {"the type": self._label, "the options": options}

    def _new_layer(self, device: torch.device | str | None) -> nn.Module:
        cls, share = _layer_class(self._name), Fraction(self.num_heads * self.head_dim, self.hidden_size)
        sizes = {"head_dim": self.head_dim, **dict.fromkeys(_EXPANSIONS, share)}
        sizes = {key: size for key, size in sizes.items() if key in signature_options(cls)}
        # Without mamba_ssm, its full pass and its decoding step give the heads different groups.
        groups = self._options.get("n_groups", 1)
        if groups not in (1, self.num_heads) and not _module(self._name).is_fast_path_available:
            raise ValueError(f"n_groups must be 1 or num_heads unless mamba_ssm is installed, got {groups!r}")
        try:
            with torch.device(device or torch.get_default_device()):
                return cls(
                    hidden_size=self.hidden_size,
                    num_heads=self.num_heads,
                    layer_idx=0,
                    **sizes,
                    **self._options,
                )
        except (AssertionError, KeyError) as error:
            raise ValueError(f"{self._label} refuses the options {self._options}: {error}") from error

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """The wrapped layers initialise themselves in their constructors only."""
        fresh = self._new_layer(next(self.parameters()).device)
        for parameter, start in zip(self.layer.parameters(), fresh.parameters(), strict=True):
            if (mesh := getattr(parameter, "device_mesh", None)) is None:
                parameter.copy_(start)
            else:
                from torch.distributed.tensor import distribute_tensor

                parameter.copy_(distribute_tensor(start, mesh, getattr(parameter, "placements", None)))

    def train(self, mode: bool = True) -> Self:
        """In training mode the wrapped layer would decode on its chunked kernel. It has no dropout."""
        super().train(mode)
        self.layer.eval()
        return self

    def extra_repr(self) -> str:
        return self._label

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        return {"x": x}

    @torch.compiler.disable
    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        x = heads["x"]
        if isinstance(context, CachedContext):
            return self._continue_rows(x, context._feed)
        if x.numel() == 0:
            return narrow(x).clone()
        if context.cu_seqlens is None:
            return self.layer(x)[0]
        # With no real token, the padding runs instead, so that the parameters still get their gradient of 0.
        sizes = [size for size in context.cu_seqlens.diff().tolist() if size] or [x.shape[1]]
        y = self._run_documents(x[:, : sum(sizes)], sizes)
        return F.pad(y, (0, 0, 0, x.shape[1] - sum(sizes)))

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return mixed

    def _run_documents(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        groups = _group(sizes)
        if LAYERS[self._name].packs and len(groups) > 1:
            bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=x.device)
            return self.layer(x, cu_seqlens=bounds)[0]
        documents = list(x[0].split(sizes))
        for places in groups.values():
            y = self.layer(torch.stack([documents[place] for place in places]))[0]
            for place, out in zip(places, y, strict=True):
                documents[place] = out
        return torch.cat(documents)[None]

    def _continue_rows(self, x: Tensor, feed: DecodeMetadata) -> Tensor:
        """Rows go together if they have as many new tokens. An empty row starts afresh, whatever it held."""
        state = feed.recall(lambda: self._empty_state(x))
        before, after = torch.stack(feed.seqlens)[..., 0].tolist()
        y = x.new_zeros(x.shape, dtype=narrow(x[:0]).dtype)
        groups = _group((end - start, start > 0) for start, end in zip(before, after, strict=True))
        for (count, has_state), rows in groups.items():
            if count == 0:
                continue
            index = slice(None) if len(rows) == len(x) else torch.tensor(rows, device=x.device)
            slot = _Slot(pytree.tree_unflatten([s if s is None else s[index] for s in state], state.layout))
            if not has_state:
                slot.clear()
            step = 1 if has_state and LAYERS[self._name].one_token_steps else count
            y[index, :count] = torch.cat(
                [self._step(part, slot) for part in x[index, :count].split(step, 1)], 1
            )
            for kept, new in zip(state, pytree.tree_leaves(slot[0]), strict=True):
                if kept is not None:
                    kept[index] = new.to(kept.dtype)
        return y

    def _empty_state(self, x: Tensor) -> "_State":
        """One token shows the state's shapes, which a first call of nothing but padding would not."""
        slot = _Slot()
        with torch.no_grad():
            self._step(x.new_zeros(1, 1, self.hidden_size), slot)
        leaves, layout = pytree.tree_flatten(slot[0])
        return _State((s if s is None else s.new_zeros(len(x), *s.shape[1:]) for s in leaves), layout)

    def _step(self, x: Tensor, slot: "_Slot") -> Tensor:
        return self.layer(x.contiguous(), past_key_values=slot, use_cache=True)[0]

    def _check_input(self, x: Tensor) -> Shapes:
        if self._split is not None:
            raise NotImplementedError(f"{self._label} cannot run under context parallelism")
        if isinstance(x, Tensor) and not _has_kernels(x):
            raise ValueError(f"{self._label} runs only on a CUDA device, but x is on {x.device}")
        if isinstance(x, Tensor) and x.dtype == torch.float64:
            raise TypeError(f"{self._label} runs in bfloat16, float16 and float32, but x is {x.dtype}")
        return super()._check_input(x)

    def _backends(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        if device.type != "cuda":
            raise ValueError(f"{self._label} runs only on a CUDA device, not on {device}")
        return {self._label: "flash-linear-attention"}

    def _mark_exempt(self) -> None:
        for name in vars(self).get("_exempt", ()):
            vars(self.layer.get_parameter(name))["_no_weight_decay"] = True


class _Slot(list[dict[str, Any]]):
    """As much of flash-linear-attention's cache as these layers use: empty, or the state of layer 0."""

    def __init__(self, *state: dict[str, Any]) -> None:
        super().__init__(state)

    def update(self, *, recurrent_state: Any, conv_state: Any, layer_idx: int, offset: int) -> None:
        self[:] = [{"recurrent_state": recurrent_state, "conv_state": conv_state}]


class _State(tuple[Any, ...]):
    """A `Cache`'s memory of a wrapped layer: the leaves of its state, and how they are nested."""

    layout: pytree.TreeSpec

    def __new__(cls, leaves: Iterable[Any], layout: pytree.TreeSpec) -> Self:
        state = super().__new__(cls, leaves)
        state.layout = layout
        return state

    def _make(self, leaves: Iterable[Any]) -> "_State":
        return _State(leaves, self.layout)


def _group(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    """Map each key to the places where it occurs."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places
