"""Make Triton's interpreter fast enough for a test suite.

It swaps every function of ``triton.language`` for an interpreted one at each launch, and again at each call
of a helper. These kernels call many small helpers, and the repeats would take most of the run.
"""

import dataclasses

import numpy
import pytest
import triton
from packaging.version import Version
from triton.runtime import interpreter


def check_numpy():
    """Give one reason, where every kernel with a loop would fail with a TypeError."""
    if Version(triton.__version__).release < (3, 7) and Version(numpy.__version__).release >= (2, 4):
        raise pytest.UsageError(
            f"Without a GPU the kernels run in Triton's interpreter, which in Triton {triton.__version__} "
            f"fails with NumPy {numpy.__version__}. Run: pip install 'numpy<2.4'"
        )


def patch_once_per_launch():
    patched = set()
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        return launch(self, *arguments, **options)

    def call_helper(self, *arguments, **options):
        if self.fn.__module__ in patched:
            return self.rewrite()(*arguments, **options)
        patched.add(self.fn.__module__)
        return call(self, *arguments, **options)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_helper


def skip_discarded_checks():
    """Each integer operation is repeated in 64 bits, for an assertion that only debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
