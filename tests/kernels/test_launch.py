"""The launcher's direct path, which the interpreter never takes."""

from tests.kernels.offline import compile_in_a_process


def test_a_repeated_launch_starts_what_triton_would():
    (counts,) = compile_in_a_process("tests.kernels.launches")
    assert counts == dict.fromkeys(("cases", "same", "direct", "hooked", "binaries"), 320)
