"""The Triton kernels of the gates."""
