"""Programs, tensors, the executor, kernels, backends and file formats."""
