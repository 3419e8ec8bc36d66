"""Checks that make their own reference, by running a model in a second way."""
