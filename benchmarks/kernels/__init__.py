"""Forward and backward times of the ops: `python -m benchmarks.kernels --help`."""
