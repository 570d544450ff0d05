"""Observation models, which convert targets to Gaussian pseudo-observations."""
