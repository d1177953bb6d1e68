"""Users' order histories as arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Orders:
    """One element per distinct ordered (user, day, item), sorted by those keys, in CSR form.

    User u's elements are `offsets[u]:offsets[u + 1]`. `day` is a day number since 1970 and `item` is an item index.
    """

    offsets: NDArray[np.int64]
    day: NDArray[np.int32]
    item: NDArray[np.int32]

    @property
    def user_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def user(self) -> NDArray[np.int32]:
        """The user index of each element."""
        return np.repeat(np.arange(self.user_count, dtype=np.int32), np.diff(self.offsets))
