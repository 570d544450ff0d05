"""The nearest-neighbor (Vecchia) solver."""
