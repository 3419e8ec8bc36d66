"""Programs written by hand."""
