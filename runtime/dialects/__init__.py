"""One folder for each model format."""
