"""Paddle's two formats, ProgramDesc and PIR: their readers, kernels and control ops."""
