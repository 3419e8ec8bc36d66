"""Running a decoder token by token, as the calls of one session."""
