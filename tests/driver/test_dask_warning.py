"""The warning about arrays left to Dask depends on all that lies beneath them."""

import warnings

import dask.array as da
import numpy as np
import pytest

import contractile as ct

SHAPE = (2500, 1000)  # 20 MB, twice the budget


@pytest.fixture(scope="module")
def x(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "x.npy"
    np.save(path, np.random.default_rng(0).random(SHAPE))
    return ct.open(path)


def corner(array):
    """A small result that only Dask can compute."""
    return da.map_blocks(
        lambda block: block[:1, :1], array, chunks=(1, 1), dtype=array.dtype
    )


def generated(seed):
    return ct.from_function(
        lambda region: np.full([x.stop - x.start for x in region], seed),
        (250, 500),
        "f8",
    )


def random(seed):
    return da.random.default_rng(seed).random((250, 500), chunks=250)


SMALL_RESULTS = {
    "singular values": lambda x: da.linalg.svd_compressed(x, 10, seed=0)[1],
    "of an expression": lambda x: da.linalg.svd_compressed(x * 2, 10, seed=0)[2],
    "planned further": lambda x: ct.asarray(corner(x)).sum(),
    "over our reduction": lambda x: corner(x.sum(0, keepdims=True)),
    "many inputs of ours": lambda _: sum(corner(generated(n)) for n in range(20)),
    "many inputs of Dask's": lambda _: sum(corner(random(n)) for n in range(20)),
}


@pytest.mark.parametrize("name", SMALL_RESULTS)
def test_a_small_result_over_large_data_is_warned_of(x, name):
    with pytest.warns(RuntimeWarning, match="up to 20.* MB .* budget of 10 MB"):
        ct.compute(SMALL_RESULTS[name](x), memory="10MB")


def test_storing_warns_too(x, tmp_path):
    with pytest.warns(RuntimeWarning, match="up to 20.* MB .* budget of 16 MB"):
        ct.store(SMALL_RESULTS["singular values"](x), tmp_path / "s.npy", memory="16MB")


def test_what_fits_is_not_warned_of(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ct.compute(corner(x[:10]), memory="10MB")
        ct.compute(SMALL_RESULTS["singular values"](x), memory="200MB")
