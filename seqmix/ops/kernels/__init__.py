"""The Triton kernels and the code that launches them. Nothing else in the package imports Triton."""
