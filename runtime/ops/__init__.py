"""What every dialect declares about its ops: kernels, control ops, semantics and typed failures."""
