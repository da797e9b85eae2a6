"""Make Triton's interpreter fast enough for a test suite.

It swaps every function of ``triton.language`` for an interpreted one at each launch, and again at each call
of a helper. These kernels call many small helpers, and the repeats would take most of the run.
"""

from triton.runtime import interpreter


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
