"""Plain Dask arrays become nodes where that is beyond doubt, and else stay Dask's."""

import dask.array as da
import numpy as np
import pytest
import zarr
from nodes import interpreted, node_of, opaque, origins
from programs import random_program

import contractile as ct
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.recognition import sources_beneath

A = np.random.default_rng(0).integers(-3, 4, (6, 8)).astype("f8")


@pytest.fixture(params=["ours", "zarr", "numpy", "persisted"])
def x(request):
    return {
        "ours": lambda: ct.matmul(A, np.eye(8), chunks=(2, 3)),
        "zarr": lambda: da.from_zarr(zarr.array(A, chunks=(2, 3))),
        "numpy": lambda: da.from_array(A, (2, 3)),
        "persisted": lambda: (da.from_array(A, (2, 3)) + 0).persist(),
    }[request.param]()


SEEN = """
da.exp(x); -da.negative(x) ** 2; da.where(x > 0, x, A); da.clip(x, -1, 1); da.real(x)
da.add(x, 1, dtype="f4"); da.nan_to_num(x); da.round(x, 1); da.abs(x).astype("i1") & 1
da.abs(x) * np.array(2, "f4"); da.abs(x)[1:, None, ::-3]; da.abs(x)[2]; da.transpose(x)
da.swapaxes(x, 0, 1); da.rechunk(x, 4); da.concatenate([x, A, x[:1]])
da.stack([x, A], 1)
da.concatenate([x, x], 1); da.stack([x[0], x[1]], -1); da.broadcast_to(x[:1], (2, 5, 8))
da.reshape(x, (3, 2, 8)); da.ravel(x); da.reshape(x, (6, 2, 4)); da.expand_dims(x, 0)
"""


def test_what_is_recognised(x):
    for text in SEEN.strip().replace("\n", "; ").split("; "):
        theirs = eval(text, globals(), {"x": x})
        assert not opaque(theirs), text
        expected = theirs.compute(scheduler="sync")
        np.testing.assert_array_equal(interpreted(theirs), expected, text, strict=True)


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: x.cumsum(0) + 1,
        lambda x: x.map_blocks(np.sort),
        lambda x: x.map_blocks(np.transpose, chunks=(2, 2)),
        lambda x: x.map_blocks(np.sqrt, dtype="f4"),
        lambda x: x.blocks[::-1],
        lambda x: x[[1, 0, 3]],
        lambda x: da.reshape_blockwise(x, (48,)),
        lambda x: da.blockwise(
            np.add, "ij", x[:, :6], "ij", x[:, :6], "ji", dtype=float
        ),
    ],
)
def test_what_only_looks_familiar_is_left_to_dask(hide):
    theirs = hide(da.from_array(abs(A), 2))
    assert opaque(theirs)
    np.testing.assert_allclose(interpreted(theirs), theirs.compute(), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_random_programs_on_plain_dask_arrays():
    """Whatever Dask makes of a program, its nodes give Dask's own values."""
    checked = 0
    for seed in range(60):
        program = random_program(seed, most_elements=300)
        try:
            results = program(da.from_array(x, 3) for x in program.inputs)
            expected = da.compute(*results, scheduler="sync")
        except Exception:  # Dask does not have all that NumPy has.
            continue
        for result, values in zip(results, expected, strict=True):
            if isinstance(result, da.Array) and result.shape == np.shape(values):
                found = interpreted(result)
                np.testing.assert_allclose(
                    found, values, 1e-3, 1e-12, err_msg=str(program)
                )
                checked += 1
    assert checked > 60


def test_depth_has_no_limit():
    x = da.from_array(A)
    for _ in range(400):
        x = x + 1
    assert not opaque(x)
    np.testing.assert_array_equal(interpreted(x), A + 400)


def test_arithmetic_on_computed_blocks_alone_is_one_load():
    hidden = da.from_array(A, 3).cumsum(0)
    theirs = da.exp(hidden) * 2
    assert [origin.name for origin in origins(theirs)] == [theirs.name]
    mixed = theirs[0] + da.from_array(A, 3)
    (blocks,) = [x for x in origins(mixed) if isinstance(x, Blocks)]
    assert blocks.name == hidden.name
    assert mixed.name not in blocks.graph.layers


def test_one_array_is_one_load(tmp_path):
    path = tmp_path / "a.zarr"
    stored = zarr.create_array(path, data=A)
    for a, b in [(path, str(path)), (stored, stored), (A, A)]:
        assert len(origins(ct.einsum("ij,ik", a, b))) == 1
    for x in (da.from_zarr(stored), da.from_array(A, 3), da.ones((4, 4)).cumsum(0)):
        assert (
            len(origins(ct.matmul(x, x) if x.shape[0] == 4 else ct.matmul(x.T, x))) == 1
        )
    assert node_of(ct.open(path)) is not node_of(ct.open(path))


def test_files_are_found_beneath_any_layer(tmp_path):
    np.save(tmp_path / "a.npy", A)
    stored = zarr.create_array(tmp_path / "b.zarr", data=A)
    theirs = (ct.open(tmp_path / "a.npy") * 2).cumsum(0) + da.from_zarr(stored).cumsum(
        0
    )
    ours = ct.matmul(theirs, A.T)
    found = {x for source in sources_beneath(ours.dask) for x in source.locations()}
    assert found == {str(tmp_path / "a.npy"), str(tmp_path / "b.zarr")}
