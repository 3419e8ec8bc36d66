"""Faults planted in real models, of which one side has been through a real tool. See `__main__`."""
