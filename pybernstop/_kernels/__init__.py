"""Compiled kernels, built from ``src/``."""
