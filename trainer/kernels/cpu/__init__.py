"""Forms of the kernels that XLA runs faster on a CPU."""
