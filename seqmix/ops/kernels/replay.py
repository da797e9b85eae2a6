"""Plans cached by shape: an op's pass as a recorded list of allocations and launches.

A pass reads no value on the host, so all that it does follows from the layouts of its tensors and from its
options. The second call with the same ones is recorded. Later calls repeat the steps on their own tensors and
skip the Python that chose them, which takes several times as long as a short call's kernels. Unlike a CUDA
graph, a plan holds no memory and suits any addresses. Training steps do repeat theirs, though, so the latest
launches are kept encoded for the addresses that they had.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.kernels import configs, launch
from seqmix.ops.kernels.binary import Address, Launch

Result = TypeVar("Result")
# A call's tensors, by the order in which they were given or made. One that no step needs again is dropped.
Slots = list[Tensor | None]
Builder = Callable[[Any], Any]  # from the slots

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty.memory_format, _aten.new_empty.default, _aten.empty_like.default)


class _Step(NamedTuple):
    take: Callable[[Slots], Tensor | None]  # returns what goes into the next slot
    last_uses: list[int]


class _Plan:
    def __init__(self) -> None:
        self.calls = 0
        self.steps: list[_Step] = []
        self.result: Builder | None = None


def run(function: Callable[..., Result], *arguments: Any) -> Result:
    """``function(inputs, ...)``, on tensors, plain values, and tuples and lists of those."""
    slots: Slots = []
    layout, precision = _layout(arguments, slots), torch.backends.cuda.matmul.fp32_precision
    plan = _plan(function, layout, precision, configs.gpu_of(arguments[0][0].device))
    if plan.result is None or launch.is_profiled():
        plan.calls += 1
        # Lengths that never come again are not worth recording.
        return _record(plan, function, arguments) if plan.calls == 2 else function(*arguments)
    for take, last_uses in plan.steps:
        slots.append(take(slots))
        for slot in last_uses:
            slots[slot] = None
    return plan.result(slots)


@functools.lru_cache(maxsize=256)
def _plan(*key: Any) -> _Plan:
    return _Plan()


@functools.lru_cache(maxsize=4096)  # of about 2 KiB each
def _encoded(start: Launch, build: Builder, used: tuple[int, ...], *addresses: int) -> Callable[[], None]:
    return start.encode(build(dict(zip(used, map(Address, addresses), strict=True))))


def _layout(items: Sequence[Any], slots: Slots) -> tuple[Any, ...]:
    """All that a pass may depend on. The tensors go into ``slots``."""
    layout: list[Any] = []
    for x in items:
        if isinstance(x, Tensor):
            slots.append(x)
            layout.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16))
        else:
            layout.append(_layout(x, slots) if isinstance(x, (tuple, list)) else x)
    return tuple(layout)


def _record(plan: _Plan, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    # The same tensor may be given twice in this call, and not in the next.
    arguments = tree_map_only(Tensor, Tensor.detach, arguments)
    given: Slots = []
    _layout(arguments, given)
    with _Recorder(given) as recorder, launch.handled_by(recorder.launch):
        result = function(*arguments)
    build = recorder.builder(result)
    for slot, step in recorder.last_use.items():
        if step < len(recorder.steps):
            recorder.steps[step].last_uses.append(slot)
    plan.steps, plan.result = recorder.steps, build
    return result


class _Recorder(TorchDispatchMode):
    """Notes each launch and each torch operation. It keeps no tensor alive."""

    def __init__(self, given: Slots) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.last_use: dict[int, int] = {}
        self._given, self._is_launching = len(given), False
        self._slots = WeakTensorKeyDictionary({x: slot for slot, x in enumerate(given)})

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords := keywords or {}))
        if self._is_launching:
            return result
        if not isinstance(result, Tensor) or any(isinstance(x, Tensor) for x in tree_leaves(keywords)):
            raise NotImplementedError(f"a pass cannot record {function}")
        if function in _ALLOCATIONS:
            layout: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
            allocate = functools.partial(torch.empty_strided, result.shape, result.stride(), **layout)
            self._add(lambda slots: allocate())
        else:
            build = self.builder(arguments)
            self._add(lambda slots: function(*build(slots), **keywords))
        self._slots[result] = self._given + len(self.steps) - 1
        return result

    def launch(self, start: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        build = self.builder(arguments)
        if isinstance(start, Launch):
            used = tuple(slot for slot, step in self.last_use.items() if step == len(self.steps))
            self._add(lambda slots: _encoded(start, build, used, *[slots[i].data_ptr() for i in used])())
        else:
            self._add(lambda slots: start(*build(slots)))
        self._is_launching = True  # Triton's interpreter works through torch.
        start(*arguments)
        self._is_launching = False

    def builder(self, x: Any) -> Builder:
        """A function that gives ``x`` with another call's tensors in it."""
        if isinstance(x, Tensor):
            slot = self._slots[x]
            self.last_use[slot] = len(self.steps)
            return itemgetter(slot)
        if isinstance(x, TensorDescriptor):
            base, layout = self.builder(x.base), (x.shape, x.strides, x.block_shape)
            return lambda slots: launch.tma_descriptor(base(slots), *layout)
        if not isinstance(x, tuple | list):
            return lambda slots: x
        varies = [isinstance(item, Tensor | TensorDescriptor | tuple | list) for item in x]
        parts = [(index, self.builder(item)) for index, item in enumerate(x) if varies[index]]
        constants = [None if varies[index] else item for index, item in enumerate(x)]
        kind = getattr(type(x), "_make", tuple if isinstance(x, tuple) else list)

        def build(slots: Slots) -> Any:
            items = constants.copy()
            for index, part in parts:
                items[index] = part(slots)
            return kind(items)

        return build

    def _add(self, take: Callable[[Any], Tensor | None]) -> None:
        self.last_use[self._given + len(self.steps)] = len(self.steps)
        self.steps.append(_Step(take, []))
