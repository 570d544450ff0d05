"""Warps, which are increasing elementwise maps between data and latent values."""
