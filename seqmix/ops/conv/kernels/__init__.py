"""The Triton kernels of the short convolution."""
