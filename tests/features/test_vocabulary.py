"""Both of Vocabulary's lookup methods equal a dictionary."""

import numpy as np
import polars as pl
import pytest
from morrow.features.vocabulary import Vocabulary


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("id_count", [0, 40, 5000])
@pytest.mark.parametrize("size", [0, 1, 300])
def test_encode_matches_dictionary(size, id_count, is_sorted):
    rng = np.random.default_rng(size + id_count)
    pool = ["", "007", "7", "é", "Z", "z", *(f"i{index}" for index in range(400))]
    known = rng.permutation(pool)[:size].tolist()
    known = sorted(known) if is_sorted else known
    ids = [[*pool, None][index] for index in rng.integers(len(pool) + 1, size=id_count)]
    expected = [known.index(value) if value in known else size for value in ids]
    assert Vocabulary(pl.Series(known, dtype=pl.String)).encode(pl.Series(ids, dtype=pl.String)).tolist() == expected
