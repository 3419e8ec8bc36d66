"""Built-in kernels, by family. Importing a family registers it."""
