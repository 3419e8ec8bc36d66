"""Reading weights and protobuf messages from files, for the dialects and for the archive."""
