"""Scalar mathematics: special functions, quadrature and root finding. No module here depends on a model."""
