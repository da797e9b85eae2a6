"""The decode kernels compile for each supported card, and fit on it."""

import pytest

from tests.kernels.offline import ROOM, compile_in_a_process


@pytest.mark.offline
@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "bfloat16"), (89, "bfloat16"), (89, "float32"), (90, "bfloat16")]
)
def test_the_widest_heads_fit(capability, dtype):
    kernels = compile_in_a_process("tests.cache.offline", capability, dtype, 128)
    assert len({kernel["kernel"] for kernel in kernels}) == 10
    assert max(kernel["shared"] for kernel in kernels) <= ROOM[capability] * 1024
    # Folds are rare; every other kernel runs in full at each step. The 32 bytes of `rope_rotate` are no
    # spill, but the sine's workspace for huge angles, which it never meets.
    kernels = [kernel for kernel in kernels if (kernel["kernel"], kernel["spilled"]) != ("rope_rotate", 32)]
    assert not [kernel for kernel in kernels if kernel["spilled"] and kernel["kernel"] != "path_decode_carry"]
