"""Running a layer's `mix` again with one of its tensors replaced.

Attention and linear recurrences give `out[i] = sum_j weights[i, j] * values[j]`. So one-hot values bring out
the weights, whatever the layer does to compute them.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from seqmix.layers.context import MixContext

Mix = Callable[[dict[str, Tensor], MixContext], Tensor]
# Where a tensor is handed over: the number of a call of the context, or 0 for `heads`; and its name there.
Site = tuple[int, str]

_PASSED_OVER = ("constant", "short_convolution", "short_convolutions")


class Probe:
    """One call of `mix`, with its result as `mixed` and the tensors that it handed over as `tensors`."""

    def __init__(self, mix: Mix, heads: dict[str, Tensor], context: MixContext) -> None:
        self._mix, self._heads, self._context = mix, heads, context
        self.mixed, self.tensors = self._run({})

    def named(self, name: str) -> Tensor | None:
        """What an op got under `name`, or else what `project_in` gave."""
        return next((self.tensors[site] for site in self._sites() if site[1] == name), None)

    def find_values(self) -> Site | None:
        """The tensor of which the result is a weighted sum. Any other does not carry a linear map through."""

        def linear_map(x: Tensor) -> Tensor:
            return x.roll(1, -1) / -2  # exact in any dtype

        for site in sorted(self._sites(), key=lambda site: site[1] != "v"):
            if self._may_be_values(values := self.tensors[site]):
                found = self._mixed_with(site, linear_map(values)).double()
                wanted = linear_map(self.mixed[..., : values.shape[-1]]).double()
                error, size = (x.nan_to_num(0, 0, 0).norm() for x in (found - wanted, wanted))
                if error <= torch.finfo(self.mixed.dtype).eps ** 0.5 * size:
                    return site
        return None

    def weights(self, site: Site, key: Tensor, keys: int) -> Tensor:
        """`[B, T, heads, keys]`, where `key [B, S]` numbers the values of each sequence.

        A recurrence's state has a fixed width, so each run finds as many keys as a value has channels.
        """
        values = self.tensors[site]
        channel = torch.arange(values.shape[-1], device=values.device)
        parts = [
            self._mixed_with(site, torch.empty_like(values).copy_(key[..., None, None] == first + channel))
            for first in range(0, max(keys, 1), len(channel))
        ]
        return torch.cat(parts, dim=-1)[..., :keys]

    def _sites(self) -> Iterator[Site]:
        yield from (site for site in self.tensors if site[0])
        yield from (site for site in self.tensors if not site[0])

    def _may_be_values(self, x: Tensor) -> bool:
        if x.ndim != 4 or not x.is_floating_point():
            return False
        rows, tokens, heads, width = self.mixed.shape
        is_by_token = len(x) == rows and x.shape[1] % max(tokens, 1) == 0
        return is_by_token and heads % x.shape[2] == 0 and x.shape[3] <= width

    def _mixed_with(self, site: Site, values: Tensor) -> Tensor:
        """Further channels of the result belong to a side stream."""
        return self._run({site: values})[0][..., : values.shape[-1]]

    def _run(self, replacements: Mapping[Site, Tensor]) -> tuple[Tensor, dict[Site, Tensor]]:
        tap, device = _Tap(replacements), next(iter(self._heads.values())).device
        # A random `mix` must draw the same in every run.
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            mixed = self._mix(tap.passing(self._heads), cast(MixContext, _TappedContext(self._context, tap)))
        return mixed, tap.seen


class _Tap:
    """Notes the tensors of each call in turn, and replaces some."""

    def __init__(self, replacements: Mapping[Site, Tensor]) -> None:
        self.seen: dict[Site, Tensor] = {}
        self._replacements, self._calls = replacements, 0

    def passing(self, arguments: dict[str, Any]) -> dict[str, Any]:
        def visit(path: Any, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            site = self._calls, str(path[-1]).strip("[']")
            self.seen[site] = x
            return self._replacements.get(site, x)

        arguments = pytree.tree_map_with_path(visit, dict(arguments))
        self._calls += 1
        return arguments


class _TappedContext:
    """A `MixContext` whose methods' arguments go through a `_Tap`."""

    def __init__(self, context: MixContext, tap: _Tap) -> None:
        self._context, self._tap = context, tap

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._context, name)
        if not inspect.ismethod(member) or name in _PASSED_OVER:
            return member

        def call(*args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(member).bind(*args, **kwargs)
            bound.arguments.update(self._tap.passing(bound.arguments))
            result = member(*bound.args, **bound.kwargs)
            return _TappedContext(result, self._tap) if isinstance(result, MixContext) else result

        return call
