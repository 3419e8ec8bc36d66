"""Searching for the changes that make a model right."""
