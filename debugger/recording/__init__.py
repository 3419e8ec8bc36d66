"""A finished run as a read-only object, which is all that an analysis sees of a session."""
