"""Adapters that make BoTorch's acquisition functions correct for transport surrogates."""
