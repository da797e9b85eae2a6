"""Custom ops that plain eager calls reach without the dispatcher.

Compilers, fake tensors, tensor subclasses and modes need to see an op as one registered unit. Nothing else
does, and the dispatcher's layers of Python take about as long as an op's own host code.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Result = TypeVar("Result")


def is_plain_call(*arguments: Any) -> bool:
    """Whether the tensors are ordinary ones, and nothing is tracing or intercepting what is done to them."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(arguments):
        return False
    if torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    # This also holds for meta and batched tensors, and for every tensor while a dispatch mode is active.
    special = torch._C._dispatch_isTensorSubclassLike
    return not any(special(x) for x in arguments if isinstance(x, Tensor))


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


class Op(Generic[Result]):
    """``torch.library.custom_op`` for a function that changes no argument and takes them all by position."""

    def __init__(self, name: str, function: Callable[..., Result]) -> None:
        self._name, self._function = name, function
        self._registered = torch.library.custom_op(name, function, mutates_args=())
        self._recorded: Callable[..., Result] = self._registered
        self.register_fake = self._registered.register_fake

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        self._registered.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *arguments: Any) -> Result:
            output = self._function(*arguments)
            setup_context(ctx, arguments, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name.replace("::", "_"), (torch.autograd.Function,), methods)
        self._recorded = function.apply

    def __call__(self, *arguments: Any) -> Result:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):  # It would be dropped.
            raise NotImplementedError(f"{self._name} has no forward-mode derivative; use backend='reference'")
        if not is_plain_call(*arguments):
            return self._registered(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self._recorded(*arguments)
        return self._function(*arguments)


def custom_op(name: str) -> Callable[[Callable[..., Result]], Op[Result]]:
    return lambda function: Op(name, function)
