"""Work that the second release saved after it had moved a scalar into a product.

That release made ``formats/version-2-scaled-products.zip`` by running this file. Never
make it again, and never change a case.
"""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import stored_jobs
from stored_jobs import HOME, A, B, D, computing, lazy, setting, store, store_afresh

import contractile as ct

ARCHIVE = Path(__file__).parents[1] / "formats" / "version-2-scaled-products.zip"
LEFT, RIGHT = A[:, :2].copy(), B[:, :2].T.copy()


def nearest(left, divisor):
    return np.floor(left @ RIGHT / divisor).sum(1)


def layers(left):
    return (2 * (left @ RIGHT)) @ D


CASES = {
    "quarters": computing(lambda: nearest(lazy(LEFT), 4), nearest(LEFT, 4), panels=1),
    "tenths": computing(lambda: nearest(lazy(LEFT), 10), nearest(LEFT, 10), panels=1),
    "layers": computing(lambda: layers(lazy(LEFT)), layers(LEFT), panels=1),
}


@pytest.mark.skipif(
    os.path.realpath(HOME) != str(HOME), reason="the records hold another path"
)
@pytest.mark.parametrize(
    ("name", "is_exact"), [("quarters", True), ("layers", True), ("tenths", False)]
)
def test_saved_totals_are_used_only_if_they_were_exact(name, is_exact):
    case = CASES[name]
    with setting(name):
        everything = store_afresh(case)
    with setting(name), mock.patch.object(stored_jobs, "ARCHIVE", ARCHIVE):
        stored_jobs.unpack(name, "stopped")
        left = store(case)
        found = ct.compute(ct.open("out.npy"))
    np.testing.assert_array_equal(found, *case.expected(), strict=True)
    assert (left < everything) == is_exact


if __name__ == "__main__":
    with mock.patch.multiple(stored_jobs, ARCHIVE=ARCHIVE, CASES=CASES):
        stored_jobs.make_archive()
