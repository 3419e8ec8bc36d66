"""What is kept of a run, so that any position and any value of it can be reached again."""
