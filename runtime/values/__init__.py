"""Tensors, their element types, and the devices and layouts that hold them."""
