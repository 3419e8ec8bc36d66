"""ONNX: its reader and writer, kernels and control ops."""
