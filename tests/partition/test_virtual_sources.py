"""How many reads a part of a reshape takes."""

import dask.array as da
import numpy as np
import pytest
from allocations import reads_of, saved
from forcing import forced_plans
from numpy.testing import assert_array_equal

import contractile as ct

PARTS = [
    lambda x: x.reshape(-1, 4)[:, 1:],
    lambda x: x.reshape(-1, 4)[3:, 2],
    lambda x: x.reshape(-1, 5, 4)[:, 1:3, ::2],
    lambda x: x.reshape(2, -1, 4)[:, 5:-5, :3].T,
]


@pytest.mark.parametrize("part", PARTS)
def test_short_rows_of_a_reshape_are_read_many_at_a_time(part, tmp_path):
    values = np.arange(400_000)
    x = saved(tmp_path / "x.npy", values)
    with reads_of(tmp_path / "x.npy") as sizes:
        assert_array_equal(part(x).compute(), part(values))
    assert 0 < len(sizes) < 50


@pytest.mark.parametrize("part", PARTS)
def test_a_task_is_given_the_blocks_of_the_whole_rows(part):
    values = np.arange(120)
    blocks = da.from_array(values, 3).map_blocks(np.copy).persist()
    for seed in range(4):
        with forced_plans(seed):
            assert_array_equal(ct.compute(part(ct.asarray(blocks))), part(values))
