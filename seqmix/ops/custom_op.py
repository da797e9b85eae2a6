"""Custom ops that plain eager calls reach without the dispatcher.

Compilers, fake tensors, tensor subclasses, modes and the profiler need to see an op as one registered unit.
Nothing else does, and the dispatcher's layers of Python take about as long as an op's own host code.
"""

import inspect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten
from torch.utils.flop_counter import register_flop_formula

from seqmix.ops.backends import on_device
from seqmix.ops.tracing import is_plain_call, is_transformed

Result = TypeVar("Result")


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


class Op(Generic[Result]):
    """``torch.library.custom_op`` for a ``function(inputs, options, ...)`` that changes no argument.

    ``inputs`` is a named tuple of tensors and ``options`` one of plain values. The registered op takes the
    fields of both, so a new field reaches the kernels with no change here or in any ``op.py``. If
    ``function`` ``launches`` kernels, it is replayed from a plan.
    """

    def __init__(self, name: str, function: Callable[..., Result], *, launches: bool = True) -> None:
        signature = inspect.signature(function)
        inputs, options, *others = signature.parameters.values()
        self._name, self._function, self._launches = name, function, launches
        self._inputs, self._options = inputs.annotation, options.annotation
        fields = [
            inspect.Parameter(field, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
            for group in (self._inputs, self._options)
            for field, annotation in group.__annotations__.items()
        ]
        flat: Any = lambda *arguments: self._run(*self._grouped(arguments))  # noqa: E731
        flat.__signature__ = signature.replace(parameters=[*fields, *others])
        self._arguments = list(flat.__signature__.parameters)
        self._registered = torch.library.custom_op(name, flat, mutates_args=())
        self._registered.register_vmap(lambda info, dims, *arguments: self._vmap(info, dims, arguments))
        self._recorded: Callable[..., Result] | None = None
        self._transformed = self._for_transforms(lambda *_: None, self._refuse_derivative)

    def register_fake(self, function: Callable[..., Result]) -> None:
        self._registered.register_fake(lambda *arguments: function(*self._grouped(arguments)))

    def register_flops(self, formula: Callable[..., int], factor: float = 1) -> None:
        """``FlopCounterMode`` counts ``factor * formula(inputs, options, ...)`` for a call."""
        namespace, name = self._name.split("::")

        @register_flop_formula(getattr(getattr(torch.ops, namespace), name), get_raw=True)
        def _(*arguments: Any, **unused: Any) -> int:
            return torch.sym_int(factor * formula(*self._grouped(arguments)))

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        """``setup_context(ctx, inputs, output, ...)`` saves tensors, and ``ctx.options`` is set for it.

        ``backward(ctx, *d_outputs)`` gives a dict of the inputs' gradients, by name.
        """

        def save(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
            tensors, ctx.options, *others = self._grouped(inputs)
            setup_context(ctx, tensors, output, *others)

        def differentiate(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, ...]:
            gradients = backward(ctx, *(d_outputs[0] if isinstance(d_outputs[0], list) else d_outputs))
            return tuple(map(gradients.get, self._arguments))

        def forward(ctx: Any, *arguments: Any) -> Any:
            inputs, ctx.options, *others = self._grouped(arguments)
            output = self._run(inputs, ctx.options, *others)
            setup_context(ctx, inputs, output, *others)
            return tuple(output) if isinstance(output, list) else output

        self._registered.register_autograd(differentiate, setup_context=save)
        # ``Function.apply`` adds only what ``torch.func`` needs, and a plain call has none of that.
        recorded = self._autograd_function(forward=forward, backward=differentiate)
        self._recorded = super(torch.autograd.Function, recorded).apply  # type: ignore[misc]
        self._transformed = self._for_transforms(save, differentiate)

    def register_backward_op(self, backward: "Op[list[Tensor]]") -> None:
        """For an op that saves only its inputs. ``backward(inputs, options, *d_outs)`` differentiates it."""

        def differentiate(ctx: Any, *d_outs: Tensor) -> dict[str, Tensor]:
            inputs = self._inputs(*ctx.saved_tensors)
            return dict(zip(present(inputs), backward(inputs, ctx.options, *d_outs), strict=True))

        backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in present(inputs).values()])
        self.register_autograd(
            differentiate, setup_context=lambda ctx, inputs, _: ctx.save_for_backward(*inputs)
        )

    def __call__(self, inputs: tuple[Any, ...], options: tuple[Any, ...], *others: Any) -> Result:
        arguments = *inputs, *options, *others
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):  # It would be dropped.
            raise NotImplementedError(f"{self._name} has no forward-mode derivative; use backend='reference'")
        if not is_plain_call(*arguments):
            return (self._transformed if is_transformed() else self._registered)(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return (self._recorded or self._registered)(*arguments)
        return self._run(inputs, options, *others)

    def _run(self, inputs: tuple[Any, ...], options: tuple[Any, ...], *others: Any) -> Result:
        if not self._launches:
            return self._function(inputs, options, *others)
        from seqmix.ops.kernels import replay

        with on_device(inputs[0].device):
            return replay.run(self._function, inputs, options, *others)

    def _for_transforms(self, save: Callable[..., None], differentiate: Callable[..., Any]) -> Any:
        """The op as ``torch.func`` takes it: its arguments flat, and its context set up apart."""

        def forward(structure: Any, *leaves: Any) -> Any:
            output = self._registered(*tree_unflatten(leaves, structure))
            return tuple(output) if isinstance(output, list) else output

        def vmap(info: Any, dims: tuple[Any, ...], structure: Any, *leaves: Any) -> tuple[Any, int]:
            output, dim = self._vmap(info, *(tree_unflatten(x, structure) for x in (dims[1:], leaves)))
            return tuple(output) if isinstance(output, list) else output, dim

        apply = self._autograd_function(
            forward=forward,
            setup_context=lambda ctx, inputs, output: save(ctx, inputs[1:], output),
            backward=lambda ctx, *d_outputs: (None, *differentiate(ctx, *d_outputs)),
            vmap=vmap,
        ).apply

        def transformed(*arguments: Any) -> Any:
            leaves, structure = tree_flatten(arguments)
            return apply(structure, *leaves)

        return transformed

    def _vmap(self, info: Any, dims: Any, arguments: tuple[Any, ...]) -> tuple[Any, int]:
        """One call for each element of the batch."""

        def call(index: int) -> Result:
            element = tree_map(lambda x, dim: x if dim is None else x.select(dim, index), arguments, dims)
            return self(*self._grouped(element))

        return tree_map(lambda *xs: torch.stack(xs), *map(call, range(info.batch_size))), 0

    def _refuse_derivative(self, *unused: Any) -> None:
        raise RuntimeError(
            f"{self._name} has no autograd formula; use backend='torch' for second derivatives"
        )

    def _autograd_function(self, **methods: Callable[..., Any]) -> Any:
        static = {name: staticmethod(method) for name, method in methods.items()}
        return type(self._name.replace("::", "_"), (torch.autograd.Function,), static)

    def _grouped(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors = len(self._inputs._fields)
        fields = tensors + len(self._options._fields)
        return (
            self._inputs(*arguments[:tensors]),
            self._options(*arguments[tensors:fields]),
            *arguments[fields:],
        )


def custom_op(name: str) -> Callable[[Callable[..., Result]], Op[Result]]:
    return lambda function: Op(name, function)


def present(tensors: Any) -> dict[str, Tensor]:
    """The floating tensors of a named tuple, by name. A backward op gives their gradients in this order."""
    return {name: x for name, x in tensors._asdict().items() if x is not None and x.is_floating_point()}
