"""PyTorch as it runs: `recording` turns a call into a Program of ATen ops, and `replay` runs those with torch."""
