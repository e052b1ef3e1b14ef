"""Kernels of our own for x86 CPUs, written for Numba and called as operations of XLA."""
