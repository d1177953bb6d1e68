"""Rules that remove scored candidates before they are ranked."""

import numpy as np


def is_above_floor(conversion: np.ndarray, user: np.ndarray, floor: float) -> np.ndarray:
    """Return whether each `conversion` is at least `floor` times its user's maximum. `user` holds indices from 0."""
    max_conversion = np.zeros(user.max(initial=0) + 1, conversion.dtype)
    np.maximum.at(max_conversion, user, conversion)
    return conversion >= floor * max_conversion[user]
