"""The Triton kernels of the rotation."""
