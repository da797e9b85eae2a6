"""Triton kernels of linear attention and the delta rule. ``passes.py`` says which run when."""
