"""Reading from slow stores: many requests at once, few round trips, local copies."""

import itertools
import threading
from collections import Counter

import dask
import numpy as np
import pytest
import zarr
from forcing import forced
from web_fixture import serving

import contractile as ct
from contractile.driver.executable import Executable
from contractile.driver.job import Job
from contractile.ir.copies import local_copy_of
from contractile.ir.digests import Digests
from contractile.storage import open_source
from contractile.storage.places import prefetching, ranges
from contractile.storage.places.remote import Remote
from contractile.system import page_cache
from contractile.worker.teams import Team

h5py = pytest.importorskip("h5py")
pytest.importorskip("aiohttp")

X = np.random.default_rng(0).integers(1, 100, (50, 37)).astype("f4")
REGIONS = [((0, 50), (0, 37)), ((7, 33), (5, 30)), ((49, 50), (36, 37))]


@pytest.fixture
def site(tmp_path):
    with serving(tmp_path) as site:
        site.url = f"http://{site.host}"
        yield site


def read(source, region):
    out = np.empty([b - a for a, b in region], source.dtype)
    source.read(region, out)
    return out


def assert_reads(url, expected):
    source = open_source(url)
    assert source.is_concurrent
    for region in REGIONS:
        index = tuple(slice(*x) for x in region)
        np.testing.assert_array_equal(read(source, region), expected[index])


def hold_until_together(site, count, wanted):
    """Fail the first ``count`` wanted requests, unless all are in flight at once."""
    barrier, passed = threading.Barrier(count), threading.Event()

    def status_for(request):
        if wanted(request) and not passed.is_set():
            try:
                barrier.wait(20)
            except threading.BrokenBarrierError:
                return 400
            passed.set()
        return None

    site.status_for = status_for
    return passed


def stages(x, memory):
    return Executable(Job("explain", [x], memory)).tiled_plan().pipeline.stages


def in_panels_of(rows):
    """Force one task, whose panels have so many rows of X."""

    def tiling(sizes):
        panel = tuple(rows if n == len(X) else n for n in sizes)
        return tuple(sizes), panel, panel

    return forced(eager=False, tiling=tiling)


@pytest.mark.parametrize(
    "options",
    [
        {"compressors": None},
        {},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.GzipCodec()},
        {"zarr_format": 2, "order": "F"},
        {"shards": (32, 32)},
        {"shards": (32, 32), "compressors": zarr.codecs.GzipCodec()},
        {"shards": {"shape": (16, 48), "index_location": "start"}},
    ],
)
def test_zarr_in_every_encoding_with_absent_chunks(site, tmp_path, options):
    values = X.copy()
    values[:16, :16] = values[32:] = 7
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=values, chunks=(16, 16), fill_value=7, **options)
    assert_reads(f"{site.url}/a.zarr", values)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">f8", "compression": "gzip"},
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
    ],
    ids=str,
)
def test_hdf5_with_its_own_filters_and_unwritten_chunks(
    site, tmp_path, options, libver
):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        options = {"dtype": "f4", "chunks": (8, 10), "fillvalue": 3} | options
        dataset = file.create_dataset("x", X.shape, maxshape=(None, 37), **options)
        dataset[16:] = X[16:]
        expected = dataset[...]
    assert_reads(f"{site.url}/a.h5:x", expected)


@pytest.mark.parametrize("most", [(50, None), (None, None), (None, 90), (90, 37)])
def test_hdf5_that_may_grow(site, tmp_path, most):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=X, chunks=(8, 10), maxshape=most)
    for region in REGIONS:
        found = read(open_source(f"{site.url}/a.h5:x"), region)
        np.testing.assert_array_equal(found, X[tuple(slice(*x) for x in region)])


def test_hdf5_with_another_filter_is_left_to_the_library(site, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(8, 10), compression="lzf")
    source = open_source(f"{site.url}/a.h5:x")
    assert not source.is_concurrent
    np.testing.assert_array_equal(read(source, REGIONS[0]), X)


def test_chunks_are_in_flight_together(site, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(2, 37))
    passed = hold_until_together(site, 25, lambda request: "/c/" in request.path)
    np.testing.assert_array_equal(
        read(open_source(f"{site.url}/a.zarr"), REGIONS[0]), X
    )
    assert passed.is_set()


def test_runs_of_a_plain_file_are_in_flight_together(site, tmp_path):
    values = np.arange(3 * 2**19, dtype="f4").reshape(3, -1)
    np.save(tmp_path / "a.npy", values)
    source = open_source(f"{site.url}/a.npy")
    passed = hold_until_together(site, 3, lambda x: "=0-" not in x.headers["Range"])
    np.testing.assert_array_equal(read(source, ((0, 3), (5, 9))), values[:, 5:9])
    assert passed.is_set()


def test_a_read_holds_no_more_answers_than_its_window(site, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(2, 37), compressors=None)
    source, out = open_source(f"{site.url}/a.zarr"), np.zeros_like(X)
    request, unused = Remote.request, []

    def counting(place, *part):
        if "/c/" in place.path:
            unused.append(len(unused) + 1 - np.count_nonzero(out[::2, 0]))
        return request(place, *part)

    monkeypatch.setattr(Remote, "request", counting)
    monkeypatch.setattr(prefetching, "LEAST_WINDOW", 4 * X[:2].nbytes)
    source.read(REGIONS[0], out)
    assert max(unused) == 4


def test_the_chunks_of_a_shard_take_one_request_after_its_index(site, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(4, 4), shards=(52, 40))
    read(open_source(f"{site.url}/a.zarr"), REGIONS[1])
    assert site.requests.count("/a.zarr/c/0/0") == 2


def test_an_hdf5_index_is_read_once_and_neighbours_are_merged(site, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(2, 5))
    source = open_source(f"{site.url}/a.h5:x")
    site.requests.clear()
    for region in REGIONS:
        read(source, region)
    assert len(site.requests) == len(REGIONS)


def test_the_leaves_of_an_hdf5_index_are_in_flight_together(site, tmp_path):
    values = np.arange(400 * 1024, dtype="f4").reshape(400, -1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 1024))

    def is_node(request):
        start, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        return int(last) - int(start) < 4096

    passed = hold_until_together(site, 4, is_node)
    source = open_source(f"{site.url}/a.h5:x")
    assert passed.is_set()
    np.testing.assert_array_equal(read(source, ((0, 400), (0, 2))), values[:, :2])


@pytest.fixture
def series(site, tmp_path):
    """Five packed NetCDF files, which together hold X / 2."""
    xr = pytest.importorskip("xarray")
    whole = xr.DataArray(X / 2, {"time": range(50)}, ("time", "x"), "v")
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    for n in range(5):
        encoding = {"v": packing | {"chunksizes": (5, 37), "zlib": True}}
        whole[10 * n : 10 * n + 10].to_netcdf(tmp_path / f"{n}.nc", encoding=encoding)
    return [f"{site.url}/{n}.nc" for n in range(5)]


def test_the_files_of_a_series_are_opened_at_once_and_asked_nothing_twice(site, series):
    import contractile.xarray as cx

    passed = hold_until_together(
        site,
        5,
        lambda x: x.headers["Range"] == "bytes=0-65535" and x.path.endswith(".nc"),
    )
    found = cx.open(series[::-1])
    assert passed.is_set()
    assert max(Counter(site.ranges).values()) == 1
    np.testing.assert_array_equal(found.time, range(50))
    np.testing.assert_array_equal(ct.compute(found.data), X / 2)


def test_the_files_beneath_one_panel_are_read_at_once(site, series):
    x = ct.open([f"{url}:v" for url in series])
    passed = hold_until_together(site, 5, lambda x: "=0-" not in x.headers["Range"])
    site.ranges.clear()
    with in_panels_of(50):
        np.testing.assert_array_equal(ct.compute(x.sum(0), memory="4GB"), X.sum(0) / 2)
    assert passed.is_set()
    assert sum("=0-" not in part for _, part in site.ranges) == 5


@pytest.mark.parametrize("suffix", ["npy", "zarr"])
def test_joined_and_sliced_files_are_read_ahead_rightly(site, tmp_path, suffix):
    for n in range(2):
        save = np.save if suffix == "npy" else zarr.save
        save(str(tmp_path / f"{n}.{suffix}"), X[25 * n : 25 * n + 25])
    x = ct.open([f"{site.url}/{n}.{suffix}" for n in range(2)])[::-1, 1::3]
    with in_panels_of(7):
        found = ct.compute(x.T @ x, memory="4GB")
    np.testing.assert_array_equal(found, X[:, 1::3].T @ X[:, 1::3])


def test_the_next_panel_is_fetched_before_this_one_is_used(site, tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(10, 37))
    total = ct.open(f"{site.url}/a.zarr").sum(0)
    passed = hold_until_together(site, 2, lambda request: "/c/" in request.path)
    with in_panels_of(10):
        assert "ahead" in str(ct.explain(total, memory="4GB"))
        np.testing.assert_array_equal(ct.compute(total, memory="4GB"), X.sum(0))
    assert passed.is_set()


@pytest.mark.parametrize("suffix", ["npy", "zarr"])
@pytest.mark.parametrize("is_cold", [True, False])
def test_a_disk_is_told_of_the_next_panel_only_if_it_is_being_read(
    tmp_path, monkeypatch, suffix, is_cold
):
    np.save(tmp_path / "a.npy", X)
    zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(10, 37), compressors=None)
    advised, will_need = [], page_cache.will_need

    def noting(descriptor, start, stop):
        advised.append(stop - start)
        will_need(descriptor, start, stop)

    monkeypatch.setattr(page_cache, "will_need", noting)
    monkeypatch.setattr(
        page_cache, "blocks_read", itertools.count(step=int(is_cold)).__next__
    )
    with in_panels_of(10):
        found = ct.compute(ct.open(tmp_path / f"a.{suffix}").sum(0))
    np.testing.assert_array_equal(found, X.sum(0))
    assert advised == [X[:10].nbytes] * 4 * is_cold


@pytest.fixture
def tall(site, tmp_path):
    """An array of 400 MB, of which no chunk is stored."""
    shape, chunks = (200_000, 512), (500, 512)
    zarr.create_array(tmp_path / "tall.zarr", shape=shape, chunks=chunks, dtype="f4")
    return ct.open(f"{site.url}/tall.zarr")


def test_the_plan_counts_both_panels_and_their_requests(tall):
    (stage,) = stages(tall.sum(0), "4GB")
    panel = 4 * np.prod(list(stage.panel.values()))
    assert stage.reads_ahead and stage.panel != stage.tile
    assert stage.task_memory > 2 * (
        panel + min(panel, 2**26) + prefetching.LEAST_WINDOW
    )


def test_a_tight_budget_and_a_local_file_do_without_reading_ahead(tall, tmp_path):
    assert not stages(tall.sum(0), "50MB")[0].reads_ahead
    assert not stages(ct.open(tmp_path / "tall.zarr").sum(0), "4GB")[0].reads_ahead


def covariance(x):
    centred = x - x.mean(0)
    return centred.T @ centred


def in_passes(x):
    """Four sums, each of which needs the one before."""
    total = 0
    for _ in range(4):
        total = abs(x - total).mean()
    return total


def test_an_input_that_is_read_again_is_copied_if_there_is_room(tall, monkeypatch):
    from contractile.driver import tiled_plans

    def remote_reads(x, memory):
        inputs = (y for x in stages(x, memory) for y in x.stage_ir.inputs)
        return sum(x.layout.concurrent for x in inputs)

    assert remote_reads(covariance(tall), "4GB") == 1
    assert remote_reads(in_passes(tall), "900MB") == 1  # It has over 40% of that.
    assert ct.explain(in_passes(tall), memory="900MB").scratch_bytes == 0
    assert ct.explain(covariance(tall), memory="4GB").scratch_bytes == 0
    assert ct.explain(in_passes(tall), memory="400MB").scratch_bytes == tall.nbytes
    assert ct.explain(tall.sum(0), memory="400MB").scratch_bytes == 0
    monkeypatch.setattr(tiled_plans, "_room_for_copies", lambda folder: 2**20)
    assert ct.explain(in_passes(tall), memory="400MB").scratch_bytes == 0


def test_a_copied_input_is_fetched_once_even_if_the_job_stops(
    site, tmp_path, monkeypatch
):
    values = np.zeros((40_000, 256))
    values[::9000] = np.random.default_rng(0).random((5, 256))
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(1000, 256))
    lazy, out = in_passes(ct.open(f"{site.url}/a.zarr")), tmp_path / "out.npy"
    run = Team.run

    def only_copying(team, *args):
        if not any(x.layout.concurrent for x in team._stage.stage_ir.inputs):
            raise ZeroDivisionError
        run(team, *args)

    with dask.config.set(num_workers=1):
        assert ct.explain(lazy, memory="70MB").scratch_bytes == values.nbytes
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Team, "run", only_copying)
            ct.store(lazy, out, memory="70MB", job_id="same")
        fetched = sum("/c/" in path for path in site.requests)
        ct.store(lazy, out, memory="70MB", job_id="same", resume=True)
    np.testing.assert_allclose(np.load(out), in_passes(values))
    assert sum("/c/" in path for path in site.requests) == fetched == 40


def test_a_copy_changes_no_digest(tall):
    from contractile.dask_interop import as_lazy

    node, digests = as_lazy(tall, "x").node, Digests(lambda node: "x")
    assert digests.of(local_copy_of(node)) == digests.of(node)


def test_ranges_are_merged_only_up_to_a_length():
    spans = [ranges.Span(n, n + 2**20, None) for n in range(0, 5 * 2**20, 2**20)]
    assert [len(x.purpose) for x in ranges.merged(spans)] == [2, 2, 1]
