"""Programs from chemistry, search and genetics, small enough for a test."""

from unittest import mock

import numpy as np
from strategies import assert_same

import contractile as ct
from contractile.storage import Scratch

RANDOM = np.random.default_rng(0)


def mp2(library, b, occupied, virtual):
    v = library.einsum("iaq,jbq->iajb", b, b)
    gap = occupied[:, None] - virtual - 10
    pairs = gap[:, :, None, None] + gap
    return (v * (2 * v - v.transpose(0, 3, 2, 1)) / pairs).sum()


def neighbours(library, queries, points):
    scores = library.matmul(queries, points.T)
    return np.sort(scores)[:, :-11:-1] if library is np else scores.topk(10, axis=1)


def kinship(library, genotypes):
    g = np.where(genotypes < 0, np.float32("nan"), genotypes.astype("f4"))
    z = (g - np.nanmean(g, axis=1, keepdims=True)) / np.nanstd(g, axis=1, keepdims=True)
    z = np.where(np.isnan(z), np.float32(0), z)
    return library.matmul(z.T, z) / len(genotypes)


INPUTS = {
    mp2: [RANDOM.random(shape) for shape in ((4, 12, 9), 4, 12)],
    neighbours: [RANDOM.random((n, 16), "f4") for n in (30, 900)],
    kinship: [RANDOM.integers(-1, 3, (600, 40), "i1")],
}


def save_inputs(program):
    for n, array in enumerate(INPUTS[program]):
        np.save(f"input{n}.npy", array)


def from_files(program):
    names = (f"input{n}.npy" for n in range(len(INPUTS[program])))
    return program(ct, *map(ct.open, names))


def check(program, path):
    expected = program(np, *INPUTS[program])
    np.testing.assert_allclose(np.load(path), expected, 1e-5, 1e-5, strict=True)


def check_stored_selections(spilling):
    x = RANDOM.random((2000, 1000) if spilling else (30, 20), "f4")
    np.save("x.npy", x)

    def selections(x):
        return [x[x > 0.2], np.argwhere(x > 0.2), *np.nonzero(x > 0.9), x[x > 2]]

    targets = ["0.npy", "1.npy", "2.zarr", "3.npy", "4.npy"]
    spy = mock.patch.object(Scratch, "array", autospec=True, side_effect=Scratch.array)
    with spy as in_scratch:
        ct.store(selections(ct.open("x.npy")), targets, memory="26MB", resume=True)
    assert in_scratch.called == spilling
    for target, expected in zip(targets, selections(x), strict=True):
        assert_same(ct.compute(ct.open(target)), expected)
