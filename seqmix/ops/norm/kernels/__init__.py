"""The Triton kernels of the RMS norm."""
