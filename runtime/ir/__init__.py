"""Programs, in one form for every file format, and what can be worked out from them without running."""
