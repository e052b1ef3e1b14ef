"""Forms of the kernels for NVIDIA's GPUs."""
