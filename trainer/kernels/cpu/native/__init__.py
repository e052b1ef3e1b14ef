"""The kernels' machine code, written for Numba. It is imported only to compile what is not cached.

Kernels allocate nothing and raise nothing. Addresses and strides are in bytes.
"""
