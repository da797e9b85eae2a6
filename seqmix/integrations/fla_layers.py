"""`fla:NAME`: flash-linear-attention's recurrent layers behind seqmix's interface.

The registry finds this module through the entry point group `seqmix.layers`. The wrapped layer never sees a
mask or an empty document, which its kin each treat in their own way. It gets dense rows of one length, or
documents that fill a packed row exactly.
"""

import functools
import importlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from inspect import Parameter
from itertools import accumulate
from types import ModuleType
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.options import signature_options
from seqmix.layers.precision import autocast
from seqmix.layers.registry import register

# These follow from `head_dim`, as a share of `hidden_size`.
_EXPANSIONS = ("expand", "expand_k")
# One `mode` ignores `cu_seqlens`, and Mamba2's fast decoding ignores `dt_limit`. Its `backend` is not ours.
_WITHHELD = (*_EXPANSIONS, "mode", "dt_limit", "backend", "layer_idx")
_COMMON = {
    "hidden_size": Parameter.empty,
    "num_heads": Parameter.empty,
    "head_dim": None,
    "backend": "auto",
    "device": None,
    "dtype": None,
}


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda


class FlaLayer(SequenceMixer):
    """A layer, held as `layer`, whose state has a fixed size, has the batch first, and holds no position."""

    name: ClassVar[str]  # of its module in `fla.layers`
    class_name: ClassVar[str]
    packs: ClassVar[bool] = True  # whether it reads `cu_seqlens`, where it might drop the keyword in silence
    one_token_steps: ClassVar[bool] = False  # whether it continues from a state by single tokens only

    capturable = False

    def __init__(
        self,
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
        self._label, defaults = f"fla:{self.name}", self.default_options()
        self.options = {name: value for name, value in options.items() if value != defaults.get(name)}
        if backend not in ("auto", "triton"):
            raise ValueError(f"backend must be 'auto' or 'triton' for {self._label}, got {backend!r}")
        self.layer = self._new_layer(device).to(dtype).eval()
        exempt = (key for key, p in self.layer.named_parameters("layer") if vars(p).get("_no_weight_decay"))
        self.no_weight_decay = tuple(exempt)

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Those of every type, then the wrapped layer's own."""
        own = signature_options(getattr(cls._source(), cls.class_name)).items()
        return _COMMON | {key: default for key, default in own if key not in (*_COMMON, *_WITHHELD)}

    @classmethod
    def _source(cls) -> ModuleType:
        try:
            return importlib.import_module(f"fla.layers.{cls.name}")
        except ModuleNotFoundError as error:
            message = f'fla:{cls.name} needs the fla extra: pip install "seqmix[fla]" ({error})'
            raise ModuleNotFoundError(message, name=error.name) from error

    def _new_layer(self, device: torch.device | str | None) -> nn.Module:
        cls, share = (
            getattr(self._source(), self.class_name),
            Fraction(self.num_heads * self.head_dim, self.hidden_size),
        )
        sizes = {"head_dim": self.head_dim, **dict.fromkeys(_EXPANSIONS, share)}
        sizes = {key: size for key, size in sizes.items() if key in signature_options(cls)}
        # Without mamba_ssm, its full pass and its decoding step give the heads different groups.
        groups = self.options.get("n_groups", 1)
        if groups not in (1, self.num_heads) and not self._source().is_fast_path_available:
            raise ValueError(f"n_groups must be 1 or num_heads unless mamba_ssm is installed, got {groups!r}")
        try:
            with torch.device(device or torch.get_default_device()):
                return cls(
                    hidden_size=self.hidden_size,
                    num_heads=self.num_heads,
                    layer_idx=0,
                    **sizes,
                    **self.options,
                )
        except (AssertionError, KeyError) as error:
            raise ValueError(f"{self._label} refuses the options {self.options}: {error}") from error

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
        return f"{self._label}, num_heads={self.num_heads}, options={dict(sorted(self.options.items()))}"

    def backends(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        if device.type != "cuda":
            raise ValueError(f"{self._label} runs only on a CUDA device, not on {device}")
        return {self._label: "flash-linear-attention"}

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        """The wrapped layer runs whole in `mix`, so it counts as one head."""
        if not _has_kernels(x):
            raise ValueError(f"{self._label} runs only on a CUDA device, but x is on {x.device}")
        if x.dtype == torch.float64:
            raise TypeError(f"{self._label} runs in bfloat16, float16 and float32, but x is {x.dtype}")
        return {self._label: x[:, :, None]}

    @torch.compiler.disable
    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        x = heads[self._label][:, :, 0]
        if context.has_cache:
            example = context.constant(self, lambda: self._example_state(x))
            size = sum(part.numel() for part in pytree.tree_leaves(example) if part is not None)
            y = context.recurrence(functools.partial(self._continue, example), x, state_shape=(size,))
        elif x.numel() == 0:
            y = autocast(x).clone()
        elif context.cu_seqlens is None:
            y = self.layer(x)[0]
        else:
            # With no real token the padding runs instead, so that the parameters still get a gradient of 0.
            sizes = [size for size in context.cu_seqlens.diff().tolist() if size] or [x.shape[1]]
            y = F.pad(self._run_documents(x[:, : sum(sizes)], sizes), (0, 0, 0, x.shape[1] - sum(sizes)))
        return y[:, :, None]

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return mixed[:, :, 0]

    def _run_documents(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        groups = _group(sizes)
        if self.packs and len(groups) > 1:
            bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=x.device)
            return self.layer(x, cu_seqlens=bounds)[0]
        documents = list(x[0].split(sizes))
        for places in groups.values():
            y = self.layer(torch.stack([documents[place] for place in places]))[0]
            for place, out in zip(places, y, strict=True):
                documents[place] = out
        return torch.cat(documents)[None]

    def _example_state(self, x: Tensor) -> Any:
        """One token shows how the state is nested, and the shape and dtype of each part."""
        slot = _Slot()
        self._feed(x.new_zeros(1, 1, self.hidden_size), slot)
        return slot[0]

    def _continue(
        self, example: Any, x: Tensor, initial_state: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The wrapped layer as a recurrence whose state is all those parts in one vector."""
        if cu_seqlens is None and (x.shape[1] == 1 or not self.one_token_steps):
            return self._continue_rows(example, x, initial_state, x.shape[1])
        sequences = list(x if cu_seqlens is None else x[0].split(cu_seqlens.diff().tolist()))
        outputs, final = [autocast(part) for part in sequences], initial_state.clone()
        by_token = initial_state.any(1).tolist() if self.one_token_steps else [False] * len(sequences)
        for (count, is_slow), places in _group(zip(map(len, sequences), by_token, strict=True)).items():
            if count:
                rows = torch.stack([sequences[place] for place in places])
                y, final[places] = self._continue_rows(example, rows, final[places], 1 if is_slow else count)
                for place, out in zip(places, y, strict=True):
                    outputs[place] = out
        return torch.cat(outputs).view(x.shape), final

    def _continue_rows(self, example: Any, x: Tensor, state: Tensor, at_once: int) -> tuple[Tensor, Tensor]:
        """Feed dense rows, `at_once` tokens at a time."""
        leaves, layout = pytree.tree_flatten(example)
        parts = iter(state.split([like.numel() for like in leaves if like is not None], dim=1))
        given = [
            like if like is None else next(parts).to(like.dtype).reshape(-1, *like.shape[1:]).contiguous()
            for like in leaves
        ]
        is_fresh = self.one_token_steps and at_once > 1
        slot = _Slot() if is_fresh else _Slot(pytree.tree_unflatten(given, layout))
        y = torch.cat([self._feed(part, slot) for part in x.split(at_once, 1)], 1)
        return y, torch.cat([s.flatten(1).float() for s in pytree.tree_leaves(slot[0]) if s is not None], 1)

    def _feed(self, x: Tensor, slot: "_Slot") -> Tensor:
        return self.layer(x.contiguous(), past_key_values=slot, use_cache=True)[0]


@register("fla:comba")
class FlaComba(FlaLayer):
    name, class_name = "comba", "Comba"


@register("fla:gated_deltanet")
class FlaGatedDeltaNet(FlaLayer):
    name, class_name = "gated_deltanet", "GatedDeltaNet"


@register("fla:gdn2")
class FlaGDN2(FlaLayer):
    name, class_name = "gdn2", "GatedDeltaNet2"


@register("fla:gla")
class FlaGLA(FlaLayer):
    name, class_name = "gla", "GatedLinearAttention"


@register("fla:gsa")
class FlaGSA(FlaLayer):
    name, class_name = "gsa", "GatedSlotAttention"


@register("fla:kda")
class FlaKDA(FlaLayer):
    name, class_name = "kda", "KimiDeltaAttention"


@register("fla:mamba2")
class FlaMamba2(FlaLayer):
    name, class_name = "mamba2", "Mamba2"
    packs, one_token_steps = False, True


class _Slot(list[dict[str, Any]]):
    """As much of flash-linear-attention's cache as these layers use: empty, or the state of layer 0."""

    def __init__(self, *state: dict[str, Any]) -> None:
        super().__init__(state)

    def update(self, *, recurrent_state: Any, conv_state: Any, layer_idx: int, offset: int) -> None:
        self[:] = [{"recurrent_state": recurrent_state, "conv_state": conv_state}]


def _group(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    """Map each key to the places where it occurs."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places
