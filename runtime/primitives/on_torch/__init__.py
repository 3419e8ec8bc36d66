"""Torch's own versions of the kernels' primitives. Importing this package registers them all, and imports torch."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
