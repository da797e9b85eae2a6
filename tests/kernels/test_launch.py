"""The launcher's direct path, which the interpreter never takes."""

from tests.kernels.process import json_lines


def test_a_repeated_launch_starts_what_triton_would():
    (counts,) = json_lines("tests.kernels.launches")
    assert counts == dict.fromkeys(("cases", "same", "direct", "hooked", "binaries"), 320)
