"""``ct.explain`` for a target, for an imagined cluster, and for xarray's objects."""

import json
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr
from forcing import pipeline_behind

import contractile as ct
import contractile.xarray
from contractile.cli import main
from contractile.driver.store import _InFiles


def unwritten(folder, name, shape, dtype="f4"):
    np.lib.format.open_memmap(folder / f"{name}.npy", "w+", dtype, shape)
    return ct.open(folder / f"{name}.npy")


def plan_that_ran(store, *arguments, **keywords):
    with mock.patch.object(
        _InFiles, "fill", autospec=True, side_effect=_InFiles.fill
    ) as fill:
        store(*arguments, **keywords)
    return fill.call_args.args[2].pipeline


def tilings(pipeline):
    return [(x.equation, x.tile, x.panel, x.keepings) for x in pipeline.stages]


@pytest.mark.parametrize("layout", [{}, {"chunks": (600, 70)}, {"shards": (-1, 300)}])
def test_a_target_gives_the_plan_of_that_store_and_is_not_touched(layout, tmp_path):
    x = unwritten(tmp_path, "x", (600, 40))
    job = {"target": tmp_path / "y.zarr", "memory": "40MB", **layout}
    explained = pipeline_behind(ct.explain, x @ x.T, **job)
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
    assert tilings(explained) == tilings(plan_that_ran(ct.store, x @ x.T, **job))
    assert explained.stages[0].stage_ir.results[0].sink.kind == "stored"
    assert ct.explain(x @ x.T, **job).flops == explained.flops
    with pytest.raises(FileExistsError):
        ct.explain(x @ x.T, overwrite=False, **job)


def test_several_arrays_take_a_list_of_targets(tmp_path):
    x = unwritten(tmp_path, "x", (600, 40))
    targets = [tmp_path / "a.npy", tmp_path / "b.npy"]
    listed = ct.explain([x + 1, x.sum(0)], target=targets)
    assert str(ct.explain(x + 1, x.sum(0), target=targets)) == str(listed)
    assert listed.bytes_moved == listed.bytes_read + x.nbytes + 40 * 4
    assert ct.explain({"a": x + 1, "b": [x.sum(0)]}).flops == listed.flops


def test_labelled_arrays_are_explained_as_they_would_be_computed_or_stored(tmp_path):
    x = unwritten(tmp_path, "x", (600, 40))
    labelled = xr.DataArray(x, dims=("time", "site"), name="x") * 2
    assert str(ct.explain(labelled)) == str(ct.explain(labelled.data))
    both = xr.Dataset({"a": labelled, "b": labelled.sum("time")})
    assert str(ct.explain(both)) == str(ct.explain(both.a.data, both.b.data))
    assert ct.explain(xr.DataArray([1.0, 2.0])).flops == 0
    packed = {"x": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    job = {"target": tmp_path / "y.zarr", "chunks": {"time": 50}, "encoding": packed}
    explained = pipeline_behind(ct.explain, labelled, **job)
    assert not job["target"].exists()
    assert explained.bytes_moved == explained.bytes_read + x.size * 2
    ran = plan_that_ran(contractile.xarray.store, labelled, **job)
    assert tilings(explained) == tilings(ran)


def test_an_imagined_cluster_shows_in_the_text_the_page_and_the_json(tmp_path):
    x = unwritten(tmp_path, "x", (10**7, 2000))
    with dask.config.set({"contractile.link-rate": "100MB"}):
        plan = ct.explain(x.T @ x, workers=20, threads=1, memory="2GB")
    assert 19 * 2000**2 * 4 / 2 <= plan.bytes_sent <= plan.bytes_read / 10
    assert plan.seconds > x.nbytes / 20 / 100e6
    for shown in " ".join(str(plan).split()), plan._html_page():
        assert "Plan for 20 workers of 1 thread" in shown
        assert "B between workers" in shown
        assert " s, with a link of 100 MB/s per worker" in shown
    data = json.loads(json.dumps(plan._as_dict(), allow_nan=False))
    assert (data["seconds"], data["bytes_sent"]) == (plan.seconds, plan.bytes_sent)
    for stage in data["stages"]:
        assert sum(stage["times"].values()) == pytest.approx(stage["seconds"])


def test_threads_alone_imagine_a_larger_machine(tmp_path):
    x = unwritten(tmp_path, "x", (8000, 8000))
    one, eight = (ct.explain(x @ x, threads=n, memory="4GB") for n in (1, 8))
    assert str(eight).startswith("Plan for 8 threads")
    assert "between workers" not in str(eight)
    assert 6 < one.seconds / eight.seconds <= 8.5
    assert eight._as_dict()["link_rate"] is None


def test_a_small_job_has_a_time_and_is_not_eager_on_a_cluster():
    small, larger = (ct.matmul(*[np.ones((n, n))] * 2) for n in (10, 200))
    assert ct.explain(larger).tasks == 0
    assert 0 < ct.explain(small).seconds < ct.explain(larger).seconds < 0.01
    assert ct.explain(small, workers=2).tasks > 0


def test_operands_and_results_take_their_time_on_the_drivers_link():
    a, b = np.ones((1000, 10)), np.ones((10, 1000))
    with dask.config.set({"contractile.link-rate": "10kB"}):
        sending = ct.explain(ct.matmul(a, b).max(), workers=4, threads=1).seconds
        fetching = ct.explain(ct.matmul(a, b), workers=4, threads=1).seconds
    assert 16 <= sending <= 4 * 16
    assert fetching - sending == pytest.approx(8e6 / 1e4, rel=0.05)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"workers": 0}, ValueError, "explain: workers must be at least 1"),
        ({"workers": 2.0}, TypeError, "explain: workers must be an integer"),
        ({"threads": True}, TypeError, "explain: threads must be an integer"),
        ({"chunks": 5}, ValueError, "chunks needs a target"),
        ({"compression": None}, ValueError, "compression needs a target"),
        ({"overwrite": False}, ValueError, "overwrite needs a target"),
        ({"target": "a.txt"}, ValueError, "must end in"),
        ({"target": 3}, TypeError, "the target must be"),
        ({"target": ["a.npy", "b.npy"]}, ValueError, "2 targets need"),
        ({"target": "a.npy", "chunks": 2}, ValueError, "can have no chunks"),
        ({"target": "a.zarr", "encoding": {}}, ValueError, "for one DataArray"),
    ],
)
def test_bad_arguments_are_refused(keywords, error, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=words):
        ct.explain(ct.asarray(np.ones(4)) + 1, **keywords)


@pytest.mark.parametrize("rate", ["fast", 0, -1, True, "100MB/s/s"])
def test_a_bad_link_rate_is_refused(rate):
    with (
        dask.config.set({"contractile.link-rate": rate}),
        pytest.raises(ValueError, match=r"contractile\.link-rate"),
    ):
        ct.explain(ct.asarray(np.ones(4)) + 1, workers=2)


@pytest.mark.parametrize("job", ["matmul x.npy x.npy -o y.zarr", "svd x.npy -k 3"])
def test_a_dry_run_imagines_more_workers_than_fit(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    unwritten(tmp_path, "x", (300, 300))
    flags = "--dry-run --json --workers 5000 --threads 2 --memory 1GB"
    with mock.patch.object(ct, "cluster", side_effect=AssertionError):
        assert main(f"{job} {flags}".split()) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["workers"], plan["threads"]) == (5000, 2)
    assert plan["seconds"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]
