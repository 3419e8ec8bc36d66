"""Cutting a few ops out of a run, as a case that anyone can reproduce."""
