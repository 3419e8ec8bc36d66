"""opstep's own file format, for programs and sessions."""
