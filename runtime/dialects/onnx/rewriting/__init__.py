"""Writing a changed copy of an ONNX model, which keeps all of its source that was not changed."""
