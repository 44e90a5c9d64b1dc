"""The type of a NumPy array, and the conversion to float32.

Shapes use these letters throughout vlatune: B is the batch size, D the size of the state, A the
size of one action, H the number of actions in a chunk, and K the number of chunks sampled for
one observation.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def as_float32(values: Any) -> Array:
    """Return a float32 copy. A value that is too large becomes infinity, with no warning."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)
