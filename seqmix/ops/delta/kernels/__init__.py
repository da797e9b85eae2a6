"""The delta rule as a scan over chunks that keeps the state on chip. passes.py runs its kernels."""
