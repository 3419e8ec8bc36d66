"""The executor: its state, one step, and a whole run."""
