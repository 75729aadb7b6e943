"""Kernel PCA: the kernel functions, and its exact and approximate solvers."""
