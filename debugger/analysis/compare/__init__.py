"""Comparing a session with a reference: pair their tensors, judge each op, and measure what it does to the output."""
