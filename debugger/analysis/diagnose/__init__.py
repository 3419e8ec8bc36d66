"""Finding the op at which one run goes wrong, from its own values."""
