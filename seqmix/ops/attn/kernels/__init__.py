"""PaTH attention as a binary tree of ordinary attention. passes.py launches the kernels in order."""
