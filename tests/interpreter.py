"""Make Triton's interpreter fast enough for a test suite.

Most of its time goes not on arithmetic but on the language's front end, which checks, casts and broadcasts
the arguments of each operation, and then calls the builder. Which calls it makes depends only on the
arguments' types, so they are recorded once and replayed.
"""

import dataclasses
import operator
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import triton
import triton.language as tl
from packaging.version import Version
from triton.runtime import interpreter

# What the kernels use most. The rest of the language goes through the front end each time.
_OPERATORS = """add radd sub rsub mul rmul truediv rtruediv floordiv mod neg getitem
    and or xor invert lshift rlshift rshift lt le gt ge eq ne"""
_FUNCTIONS = "load store atomic_max arange full where dot trans minimum maximum abs exp exp2"


def check_numpy():
    """Give one reason, where every kernel with a loop would fail with a TypeError."""
    if Version(triton.__version__).release < (3, 7) and Version(numpy.__version__).release >= (2, 4):
        raise pytest.UsageError(
            f"Without a GPU the kernels run in Triton's interpreter, which in Triton {triton.__version__} "
            f"fails with NumPy {numpy.__version__}. Run: pip install 'numpy<2.4'"
        )


def speed_up():
    # Each integer operation would be repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    tl.tensor.__init__ = _with_shared_fields(tl.tensor.__init__)
    interpreter.ScanOps.generic_scan = _scan

    # Triton swaps the language for an interpreted one at each launch and call of a helper. Once will do.
    # Triton 3.6 would also give each function a front end of its own.
    with mock.patch.object(interpreter, "TritonSemantic", return_value=interpreter.interpreter_semantic):
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: SimpleNamespace(restore=lambda: None)

    for owner, names in (
        (tl, _FUNCTIONS.split()),
        (tl.tensor, ["to", *(f"__{name}__" for name in _OPERATORS.split())]),
        (tl.core.tensor_descriptor_base, ["load", "store"]),
    ):
        for name in names:
            setattr(owner, name, _replayed(getattr(owner, name)))


def _by_name(function):
    """``functools.cache`` for a function of one of Triton's types, which cannot all be hashed."""
    known = {}
    return lambda kind: known.get(kind.name) or known.setdefault(kind.name, function(kind))


def _with_shared_fields(initialise):
    """Apart from its handle, all that a tensor holds follows from its type."""

    @_by_name
    def fields(kind):
        initialise(tensor := object.__new__(tl.tensor), None, kind)
        return vars(tensor)

    return lambda self, handle, type: vars(self).update(fields(type), handle=handle)


def _scan(self, tensors):
    """In doubling steps, much as on a GPU. The interpreter's own calls the function for each element."""
    arrays, distance = [x.handle.data.swapaxes(0, self.axis).copy() for x in tensors], 1

    def as_tensors(arrays):
        return [self.to_tensor(array, x.dtype) for array, x in zip(arrays, tensors, strict=True)]

    while distance < len(arrays[0]):
        earlier = [numpy.roll(array, distance, 0) for array in arrays]
        joined = self.combine_fn.fn(*as_tensors(earlier), *as_tensors(arrays))
        for array, x in zip(arrays, joined if len(arrays) > 1 else [joined], strict=True):
            array[distance:] = x.handle.data[distance:]
        distance *= 2
    return as_tensors(array.swapaxes(0, self.axis) for array in arrays)


def _replayed(operation):
    plans = {}

    def call(*arguments, **options):
        if "_semantic" in options:  # from within the front end
            return operation(*arguments, **options)
        handles = []
        key = _describe(arguments, handles)
        if options:
            key = key, *options, _describe(options.values(), handles)
        if (plan := plans.get(key)) is not None:
            return plan(handles)
        recorder = _Recorder(handles)
        with mock.patch.object(interpreter.interpreter_semantic, "builder", recorder):
            result = operation(*arguments, **options)
        # x * x would not show which factor goes where.
        if len(set(map(id, handles))) == len(handles) and recorder.has_seen(result.handle):
            plans[key] = recorder.plan(result)
        return result

    return call


def _describe(values, handles):
    """All that the front end can see of some arguments. Their data go to ``handles``."""
    key = []
    for value in values:
        kind = type(value)
        if kind is tl.tensor:
            handles.append(value.handle)
            key.append(value.type.name)
        elif kind is slice or kind is tl.pointer_type:
            key.append(repr(value))
        elif kind is tl.constexpr:
            key.append((kind, _describe([value.value], handles)))
        elif isinstance(value, list | tuple | tl.tuple):
            key.append((kind, _describe(value, handles)))
        elif isinstance(value, tl.core.tensor_descriptor_base):
            handles.append(value.handle)
            key.append((kind, value.block_type.name))
        else:
            key.append((kind, value))
    return tuple(key)


class _Recorder:
    """Stands in for the builder, and notes its calls with the place that each argument came from."""

    def __init__(self, handles):
        self.handles, self.calls = list(handles), []

    def __getattr__(self, name):
        method = getattr(interpreter.interpreter_builder, name)
        if not name.startswith("create_"):  # types, constants and options
            return method

        def record(*arguments):
            self.calls.append((method, [*map(self.source, arguments)]))
            self.handles.append(method(*arguments))
            return self.handles[-1]

        return record

    def has_seen(self, value):
        return any(handle is value for handle in self.handles)

    def source(self, value):
        """A function that finds the counterpart of ``value`` among a replay's handles."""
        if isinstance(value, list):
            sources = [*map(self.source, value)]
            return lambda handles: [source(handles) for source in sources]
        places = [index for index, handle in enumerate(self.handles) if handle is value is not None]
        return operator.itemgetter(places[0]) if places else lambda handles: value

    def plan(self, result):
        calls, source, kind = self.calls, self.source(result.handle), result.type

        def replay(handles):
            for method, sources in calls:
                handles.append(method(*[source(handles) for source in sources]))
            return tl.tensor(source(handles), kind)

        return replay
