"""Backward passes, written as ordinary ops."""
