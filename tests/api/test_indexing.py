"""Random indices of every kind, read and written through, beside NumPy."""

import random
import re

import numpy as np
import pytest
from allocations import saved
from forcing import forced, forced_plans
from nodes import opaque
from numpy.testing import assert_array_equal

import contractile as ct
from contractile.api.numpy import last_writes

INTEGERS = ["i8", "i8", "i1", "u1", "u8", "i4"]


def drawn_index(rng, shape):
    """An index that is mostly valid, whose arrays broadcast in every possible way."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    common = [rng.choice([1, 2, 3, 3]) for _ in range(rng.randint(1, 3))]
    items, axis = [], 0
    while axis < len(shape) and rng.random() < 0.93:
        length = shape[axis]
        kind = rng.choice("aaaaarrmsssin.b")
        if kind == "a":
            sides = [rng.choice([1, n, n]) for n in common][
                rng.randint(0, len(common)) :
            ]
            dtype = rng.choice(INTEGERS)
            low = 0 if dtype[0] == "u" else -length
            high = length + (rng.random() < 0.03)
            items.append(numbers.integers(low, max(1, high), sides).astype(dtype))
        elif kind == "r":
            at = rng.randrange(len(common))
            start = rng.randint(0, max(0, length - common[at]))
            places = np.arange(start, start + common[at])[:: rng.choice([1, -1])]
            items.append(places.reshape(-1, *[1] * (len(common) - at - 1)))
        elif kind == "m":
            mask = np.zeros(shape[axis : axis + rng.randint(1, 3)], bool)
            count = min(mask.size, rng.choice([common[-1]] * 4 + [0, 1, 5]))
            mask.flat[numbers.permutation(mask.size)[:count]] = True
            items.append(mask)
            axis += mask.ndim - 1
        elif kind == "s":
            bounds = (rng.choice([None, None, 1, -1]) for _ in range(2))
            items.append(slice(*bounds, rng.choice([None, None, 2, -1])))
        elif kind == "i":
            items.append(rng.randint(-length, max(0, length - 1)))
        elif kind == "." and not any(x is ... for x in items):
            items.append(...)
            axis += rng.randint(0, len(shape) - axis) - 1
        else:
            items.append(np.array(rng.random() < 0.8) if kind == "b" else None)
            axis -= 1
        axis += 1
    if any(x is ... for x in items):
        items += [slice(None)] * (len(shape) - axis)
    return tuple(items)


def made_lazy(rng, index):
    def one(item):
        if not isinstance(item, np.ndarray):
            return item
        form = rng.choice([ct.asarray, ct.asarray, np.asarray, np.ndarray.tolist])
        return form(item) if item.size else item

    return tuple(map(one, index))


def case(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 4, 5] * 8 + [0]) for _ in range(rng.randint(1, 4))]
    values = np.arange(np.prod(shape)).reshape(shape)
    index = drawn_index(rng, shape)
    return rng, values, index, made_lazy(rng, index)


def assert_computes_to(lazy, expected, seed):
    assert isinstance(lazy, ct.Array) and not opaque(lazy)
    with forced_plans(seed) if seed % 4 == 0 else forced():
        found = ct.compute(lazy)
    assert_array_equal(found, expected, f"seed {seed}", strict=True)
    assert lazy.shape == np.shape(expected)


def require_refusal(x, index, ours):
    """A lazy index is checked only where some value is taken through it."""
    with pytest.raises(IndexError):
        if not ct.compute(x[ours]).size:
            raise IndexError(index)


@pytest.mark.parametrize("batch", range(4))
def test_reading(batch, tmp_path):
    for seed in range(100 * batch, 100 * batch + 100):
        _, values, index, ours = case(seed)
        in_file = seed % 8 == 0
        x = saved(tmp_path / f"{seed}.npy", values) if in_file else ct.asarray(values)
        try:
            expected = values[index]
        except IndexError:
            require_refusal(x, index, ours)
        else:
            assert_computes_to(x[ours], expected, seed)


@pytest.mark.parametrize("batch", range(4))
def test_writing_keeps_the_last_of_repeated_indices(batch, monkeypatch):
    if batch == 3:  # Take the routes of long axes.
        monkeypatch.setattr(last_writes, "_SEARCHED_AXIS", 3)
        monkeypatch.setattr(last_writes, "LONGEST_ROW", 4)
    for seed in range(1000 + 60 * batch, 1060 + 60 * batch):
        rng, values, index, ours = case(seed)
        try:
            shape = values[index].shape
        except IndexError:
            continue
        sides = [rng.choice([1, n, n, n]) for n in shape][rng.choice([0, 0, 1, 9]) :]
        new = -1 - np.arange(np.prod(sides, dtype=int)).reshape(sides)
        x = ct.asarray(values.copy())
        view = x[::-1]
        x[ours] = rng.choice([ct.asarray, np.asarray])(new)
        # NumPy's own order of writes follows the strides, so these are made in C order.
        places = values[index].ravel().tolist()
        for place, value in zip(places, np.broadcast_to(new, shape).flat, strict=True):
            values.flat[place] = value
        assert_computes_to(view, values[::-1], seed)


CALLS = [
    "np.take(x, k * 9, 1, mode='wrap')",
    "x.take(k - 2, mode='clip')",
    "np.choose(k % 3, [x[0], 2.5, x[:, :1]])",
    "np.choose(k[:, None], x, mode='wrap')",
    "x.compress(k > 1, 1)",
    "np.compress(k[:3], x)",
    "np.extract(x % 3, x)",
    "x[np.ix_(k[:3], k > 1)]",
    "x[np.nonzero(x % 4 == 1)]",
    "np.argwhere(x % 4 == 1) * 2",
    "np.delete(x, [4, 0, -1], 1)",
    "np.delete(x, k[:2])",
    "np.delete(x, k > 1, 1)",
    "np.insert(x, [3, 0, 3, 6], x[:, :4], 1)",
    "np.insert(x, 2, k, 0)",
    "np.insert(x, [2], x, -1)",
    "np.ravel_multi_index((k, k[::-1] + 3), (5, 6), ('raise', 'wrap'), 'F')",
    "np.unravel_index(k * 5, (2, 3, 4))[1]",
    "x.put(k * 7, [-1, -2], 'wrap') or x",
    "np.put_along_axis(x, x.argmax(1, keepdims=True), -1, 1) or x",
    "np.put_along_axis(x, k.reshape(1, 6), -x[:1], 0) or x",
    "np.put_along_axis(x, x[:, :4] % 3, -x[:, :4], 1) or x",
    "np.putmask(x, x % 4 == 1, -k[:4]) or x",
    "np.place(x, x % 4 == 1, -k[:4]) or x",
    "x.__setitem__(x % 4 == 1, -x[x % 4 == 1]) or x",
    "x.__setitem__(k[:5] > 1, -x[k[:5] > 1]) or x",
]
X, K = np.arange(30).reshape(5, 6), np.array([3, 0, 4, 3, 1, 2])


@pytest.mark.parametrize("text", CALLS)
def test_the_functions_that_index_are_planned(text):
    expected = eval(text, {"np": np, "x": X.copy(), "k": K})
    lazy = eval(text, {"np": np, "x": ct.asarray(X), "k": ct.asarray(K)})
    assert_computes_to(lazy, expected, 0)


@pytest.mark.parametrize(
    "text",
    [
        "x[k]",
        "x[k, k * 0]",
        "x[k[:, None] * 0, k]",
        "x[np.arange(3), k]",
        "np.take_along_axis(x[:3], k[:, None], 1)",
        "x.__setitem__(k, 1) or x",
        "x.__setitem__((np.arange(3), k), x[0, :3]) or x",
        "np.put(x[0], k, 1) or x",
        "np.delete(x, k, 0)",
        "np.choose(k, [x[0, :3], 1])",
    ],
)
def test_an_index_out_of_range_is_named(text):
    for bad in (np.int8(-7), np.int64(2**62), np.uint64(2**64 - 1), np.uint8(255)):
        for form in (np.asarray, ct.asarray):
            names = {
                "np": np,
                "x": ct.asarray(X),
                "k": form(np.array([0, bad, 1], bad.dtype)),
            }
            with pytest.raises(IndexError, match=re.escape(f" {bad}")):
                ct.compute(eval(text, names))
