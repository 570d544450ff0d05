"""Solvers: the quadratic form, the log determinant and the latent posterior of a kernel matrix."""
