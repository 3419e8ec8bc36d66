"""From what a user passes as inputs to values that fit the model."""
