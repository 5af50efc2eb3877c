"""``contractile svd``: a PCA from a batch script."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from contractile.api.linalg.passes import Passes
from contractile.cli import main, svd

PCA = "svd x.npy -k 3 --center --scale -o pca.zarr -q"


@pytest.fixture(autouse=True)
def x(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    values = rng.standard_normal((300, 30)) @ rng.standard_normal((30, 60))
    values += 7 + rng.standard_normal(values.shape)
    values[:, 5] = 0.1
    np.save("x.npy", values)
    return values


@pytest.fixture
def passes(monkeypatch):
    """Make the search take several passes, and list them as they end."""
    done, product = [], Passes.product
    monkeypatch.setattr(Passes, "gram_seconds", lambda *_: np.inf)
    monkeypatch.setattr(Passes, "product", lambda *a: [product(*a), done.append(a)][0])
    return done


def run(line):
    return main(shlex.split(line))


def assert_factors(matrix):
    found = xr.open_zarr("pca.zarr").load()
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(found.s, s[:3], rtol=1e-4)
    product = xr.dot(found.u * found.s, found.vt, dim="component")
    np.testing.assert_allclose(product, u[:, :3] * s[:3] @ vt[:3], atol=0.05)
    assert sorted(os.listdir()) == ["pca.zarr", "x.npy"]
    return found


def standardised(x):
    scale = np.where(np.arange(60) == 5, 1, x.std(0))
    return (x - x.mean(0)) / scale, scale


def test_a_pca_is_stored_with_its_means_and_scales(x):
    assert run(PCA) == 0
    matrix, scale = standardised(x)
    found = assert_factors(matrix)
    np.testing.assert_allclose([found["mean"], found["scale"]], [x.mean(0), scale])


def test_without_flags_it_is_the_plain_svd(x, capsys):
    assert run("svd x.npy -k 3 -o pca.zarr --dtype float32 --tol 1e-5 --seed 2") == 0
    found = assert_factors(x)
    assert set(found) == {"u", "s", "vt"} and found.u.dtype == np.float32
    assert capsys.readouterr().out.startswith("Plan for")


@pytest.mark.parametrize("where", ["the third pass", "the store"])
def test_resume_repeats_no_pass(x, passes, where, monkeypatch):
    assert run(PCA) == 0
    count, product = len(passes), Passes.product
    passes.clear()

    def stop(*arguments, **_):
        if len(passes) >= 2:
            raise KeyboardInterrupt
        return product(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(
            *((svd.ct, "store") if "store" in where else (Passes, "product")), stop
        )
        assert run(f"{PCA} --overwrite") == 75
    assert run(PCA) == 2
    assert run(f"{PCA} --overwrite --resume") == 0
    assert run(f"{PCA} --resume") == 0
    assert len(passes) == count > 2
    assert_factors(standardised(x)[0])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x.npy -o a.zarr", "required: -k"),
        ("x.npy -k 61 -o a.zarr", "k is 61"),
        ("x.npy -k 2 -o a.npy", "must end in .zarr"),
        ("x.npy -k 2 -o missing/a.zarr", "does not exist"),
        ("vector.npy -k 1 --center -o a.zarr", "must be a matrix"),
        ("nan.npy -k 1 --center -o a.zarr", "has NaN"),
        ("x.npy -k 2 -o pca.zarr", "Pass --overwrite"),
        ("x.npy -k 2 -o pca.zarr --resume", "not this job's"),
    ],
)
def test_bad_input_changes_no_file(line, words, capsys):
    np.save("vector.npy", np.ones(3))
    np.save("nan.npy", [[1, np.nan], [2, 3]])
    assert "pca.zarr" not in line or run(PCA) == 0
    before = sorted(Path().rglob("*"))
    assert run(f"svd {line}") == 2
    assert words in capsys.readouterr().err and sorted(Path().rglob("*")) == before


def test_a_dry_run_computes_nothing(passes, capsys):
    assert run("svd x.npy -k 3 --center --dry-run") == 0
    assert (
        "Plan" in capsys.readouterr().out and os.listdir() == ["x.npy"] and not passes
    )
