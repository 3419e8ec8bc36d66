"""What every kernel needs in order to work on the arrays of any backend."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from opstep.runtime.device import Array


def namespace(x: Array) -> Any:
    """The array API of the library that owns `x`. NumPy 2 speaks it without a wrapper."""
    return np if isinstance(x, np.ndarray | np.generic) else array_namespace(x)
