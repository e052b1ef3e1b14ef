"""Forms of the kernels for TPUs: those that JAX ships, written in Pallas."""
