"""Array functions that the dialects share, for NumPy and for torch."""
