"""Kernels for a few new tokens against a cache. They update it in place and read no value on the host."""
