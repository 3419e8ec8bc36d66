"""What the analyses need for a session of many calls: the first call that goes wrong, and who wrote a carried value."""
