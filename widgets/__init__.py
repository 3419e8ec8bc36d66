"""Notebook panels."""
