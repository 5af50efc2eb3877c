"""Arithmetic on boxes agrees with counting elements."""

import numpy as np
import pytest
from storage_support import random_region

from contractile.storage import extent, intersect, slices, subtract
from contractile.storage.regions import batches, cut, volume, whole, within

SHAPES = pytest.mark.parametrize("shape", [(), (12,), (7, 9), (4, 5, 3, 4)], ids=str)


def cover(shape, regions):
    counts = np.zeros(shape, int)
    for region in regions:
        counts[slices(region)] += 1
    return counts


@SHAPES
def test_subtract_covers_the_rest_once(shape):
    rng = np.random.default_rng(0)
    for _ in range(100):
        box = random_region(rng, shape)
        holes = [random_region(rng, shape) for _ in range(rng.integers(6))]
        left = subtract(box, holes)
        expected = cover(shape, [box]) * (cover(shape, holes) == 0)
        assert np.array_equal(cover(shape, left), expected)
        assert all(map(volume, left))


def test_subtract_leaves_few_boxes():
    done = list(cut(whole((100, 100)), (1, 1)))[:5030]
    assert subtract(whole((100, 100)), done) == [
        ((50, 51), (30, 100)),
        ((51, 100), (0, 100)),
    ]
    assert subtract(((0, 0), (0, 5)), []) == []


@SHAPES
def test_intersect_and_within(shape):
    rng, values = np.random.default_rng(0), np.random.default_rng(1).random(shape)
    for _ in range(100):
        a, b = random_region(rng, shape), random_region(rng, shape)
        common = intersect(a, b)
        both = cover(shape, [a, b]) == 2
        assert (common is not None) == both.any()
        if common is not None:
            assert np.array_equal(cover(shape, [common]), both)
            view = values[(*slices(a), ...)][within(common, a)]
            assert view.shape == extent(common)
            assert np.array_equal(view, values[slices(common)])


@SHAPES
def test_cut_and_batches_never_split_a_cell(shape):
    rng = np.random.default_rng(0)
    for _ in range(50):
        region, limit = random_region(rng, shape), int(rng.integers(1, 9))
        cells = tuple(rng.integers(1, 5, len(shape)).tolist())
        pieces = list(cut(region, cells))
        assert np.array_equal(cover(shape, pieces), cover(shape, [region]))
        grouped = [list(cut(part, cells)) for part in batches(region, cells, limit)]
        assert sorted(piece for group in grouped for piece in group) == pieces
        assert all(0 < len(group) <= limit for group in grouped)
