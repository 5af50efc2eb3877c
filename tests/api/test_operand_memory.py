"""What a program holds before its job starts is inside the budget too.

Run as a script, this measures one program.
"""

import subprocess
import sys

import dask
import numpy as np
import pytest
from measured import reset_peak, status

import contractile as ct

BUDGET = 60_000_000
LENGTH = 875_000  # 7 MB


def twenty_operands(arrays):
    total = ct.asarray(arrays[0])
    for array in arrays:
        total = total + array
    return total.sum(), 21 * LENGTH


def wide_triangle(arrays):
    ones = np.broadcast_to(ct.asarray(np.int8(1)), (2, 40_000_000))
    return np.triu(ones).sum(), 80_000_000 - 1


def long_writes(arrays):
    x = np.zeros_like(ct.asarray(1.0), shape=(2, 20_000_000))
    x[:, ::4] = 1
    np.fill_diagonal(x, 3)
    return x.sum(), 10_000_000 + 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("program", "known"),
    [
        (twenty_operands, "before"),
        (twenty_operands, "later"),
        (wide_triangle, "later"),
        (long_writes, "later"),
    ],
)
def test_building_and_running_keep_to_the_budget(program, known):
    peak = subprocess.check_output([sys.executable, __file__, program.__name__, known])
    assert int(peak) <= BUDGET


def measure(name, known):
    ct.compute(ct.matmul(np.eye(300), np.eye(300)), memory=BUDGET, progress=False)
    arrays = [np.ones(LENGTH) for _ in range(20)]
    before = reset_peak()
    with dask.config.set({"contractile.memory": BUDGET if known == "before" else None}):
        result, expected = globals()[name](arrays)
        assert ct.compute(result, memory=BUDGET, progress=False) == expected
    print(status("VmHWM") - before)


if __name__ == "__main__":
    measure(*sys.argv[1:])
