"""What the ops' Triton kernels share. Only folders named ``kernels`` import Triton."""
