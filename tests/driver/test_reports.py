"""What ``report=`` writes, where it refuses to, and what tasks measure for it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from browser import needs_browser, probed
from forcing import forced, forced_plans, planning_with, stages_of
from sampling import one_in
from web_fixture import serving

import contractile as ct
import contractile.xarray as cx
from contractile.cli import main
from contractile.driver import monitor, watching
from contractile.driver.reports import JobReport, figures, page, timeline
from contractile.kernels import SliceLoop
from contractile.storage.places import Local, arrivals
from contractile.worker import meters, tasks
from contractile.worker.panels import Panels

A = np.random.default_rng(0).integers(-3, 4, (24, 12)) * 1.0
PARTS = "reading", "waiting", "computing", "writing"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)


def report(path="r.json"):
    return json.loads(Path(path).read_text())


def cut(tile, panel, **options):
    def lengths(sizes):
        return [tuple(min(n, most) for n in sizes) for most in (tile, panel, panel)]

    return planning_with(lengths, **options)


def two_stages(path="a.npy"):
    x = ct.open(path)
    return x @ (x.T @ x)


def apart():
    return cut(12, 6, materialise=lambda node: True)


def failing_in(call, error):
    run, calls = SliceLoop.run, []

    def failing(*arguments, **keywords):
        calls.append(None)
        if len(calls) >= call:
            raise error
        run(*arguments, **keywords)

    return mock.patch.object(SliceLoop, "run", failing)


@pytest.fixture
def tallies():
    """Each finished job's tallies, by stage."""
    with mock.patch.object(
        JobReport, "end", autospec=True, side_effect=JobReport.end
    ) as end:
        yield lambda: end.call_args.args[2]


def test_each_stage_is_given_as_planned_and_as_measured():
    with apart():
        stages = stages_of(two_stages())
        found = ct.compute(two_stages(), report="r.json")
    np.testing.assert_array_equal(found, A @ A.T @ A)
    made = report()
    assert (made["outcome"], made["error"]) == ("finished", None)
    assert made["files"] == [os.path.realpath("a.npy")]
    assert len(stages) > 1
    for stage, entry in zip(stages, made["stages"], strict=True):
        planned, measured = entry["planned"], entry["measured"]
        assert entry["equation"] == stage.equation
        assert planned["seconds"] == pytest.approx(stage.seconds, abs=1e-5)
        assert planned["memory"] >= stage.task_memory
        assert (measured["tasks"], measured["done"]) == (stage.tasks, 1)
        for side in planned, measured:
            total = sum(side[x] for x in PARTS)
            assert total == pytest.approx(side["seconds"], abs=1e-5)
    measured = sum(x["measured"]["seconds"] for x in made["stages"])
    assert measured <= made["jobs"][0]["seconds"] <= made["seconds"]


def test_time_is_counted_where_it_is_spent(monkeypatch):
    """On a clock that only these calls advance."""
    clock = mock.Mock(monotonic=lambda: clock.now, time=lambda: clock.now, now=5.0)

    def taking(seconds, owner, name):
        usual = getattr(owner, name)

        def slow(*arguments, **keywords):
            clock.now += seconds
            return usual(*arguments, **keywords)

        monkeypatch.setattr(owner, name, slow)

    for module in meters, watching, monitor, figures:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(monitor.Monitor, "_follow", lambda _: None)
    taking(1, Panels, "move_to")
    taking(10, SliceLoop, "run")
    taking(100, tasks, "write_image")
    taking(1000, watching.JobWatch, "running")
    zarr.create_array("a.zarr", data=A, chunks=(6, 6))
    with cut(12, 6), dask.config.set(num_workers=1):
        ct.store(-ct.open("a.zarr"), "b.npy", report="r.json", progress=False)
    made = report()
    measured, (worker,) = made["stages"][0]["measured"], made["workers"]
    assert [measured[x] for x in PARTS] == [8, 2000, 80, 200]
    assert [worker[x] for x in meters.PHASES] == [8, 80, 200]
    step, (row,) = made["timeline"]["step"], made["timeline"]["rows"]
    writing = np.flatnonzero(row["writing"]) * step
    assert writing[[0, -1]] == pytest.approx([1044, 2288], abs=step)


HOLDS_48_MB = """
import numpy as np
import contractile as ct
from contractile.kernels import SliceLoop

run, held = SliceLoop.run, []

def holding(*arguments, **keywords):
    held.append(np.ones(6_000_000))
    run(*arguments, **keywords)

SliceLoop.run = holding
ct.compute(-ct.open("a.npy"), report="r.json")
"""


def test_measured_memory_is_the_tasks_own():
    """In a new process, since this one may reuse or free what earlier tests held."""
    subprocess.run([sys.executable, "-c", HOLDS_48_MB], check=True)
    assert 30e6 < report()["stages"][0]["measured"]["memory"] < 70e6


@pytest.mark.parametrize("seed", one_in(6, range(1, 19)))
def test_every_plan_ends_with_all_of_its_shares(seed, tallies):
    x = ct.open("a.npy")
    with forced_plans(seed), dask.config.set(num_workers=2):
        ct.compute(x @ x.T, (x - x.mean(0)).var(1), x[x > 0], report="r.json")
    assert len(tallies()) == len(report()["stages"])
    for tally in tallies().values():
        assert (tally.begun, tally.computed, tally.written) == pytest.approx((1, 1, 1))


@pytest.mark.parametrize("name", ["a.npy", "a.zarr", "shards.zarr", "a.h5:/a"])
def test_remote_bytes_are_counted_as_they_arrive(name, tallies, tmp_path):
    zarr.create_array("a.zarr", data=A, chunks=(3, 6))
    zarr.create_array("shards.zarr", data=A, chunks=(3, 6), shards=(6, 12))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("a", data=A, chunks=(3, 6), compression="gzip")
    with (
        serving(tmp_path) as site,
        cut(24, 12),
        mock.patch.object(arrivals, "note", wraps=arrivals.note) as note,
    ):
        x = ct.open(f"http://{site.host}/{name}")
        ct.compute(x.sum(0), report="r.json")
        assert sum(call.args[0] for call in note.call_args_list) == A.nbytes
        for result in x @ x.T, x @ A.T, x[1:] - x[:-1]:
            ct.compute(result, report="r.json")
            tally = tallies()[0]
            assert (tally.asked, tally.arrived) == pytest.approx((1, 1))
            assert tally.fetching > 0


def test_a_read_under_way_counts_for_what_has_arrived():
    watch = watching.JobWatch(watching.new_job_name(), measuring=True)
    with watch.running(1):
        meter = meters.CURRENT.get()
        meter.expect(0.5, 1000)
        with meter.fetching(400):
            arrivals.note(100)
            during = watch.status().tallies[0]
    assert (during.asked, during.arrived) == pytest.approx((0.2, 0.05))
    assert watch.status().tallies[0].arrived == pytest.approx(0.2)


def test_a_job_that_nobody_watches_is_not_measured():
    with (
        apart(),
        mock.patch.object(watching, "TaskMeter", side_effect=AssertionError),
        mock.patch.object(monitor.Monitor, "__init__", side_effect=AssertionError),
    ):
        np.testing.assert_array_equal(
            ct.compute(two_stages(), progress=False), A @ A.T @ A
        )


def test_an_eager_job_is_one_stage(capsys):
    x = ct.asarray(A).sum(0)
    assert ct.explain(x).tasks == 0
    np.testing.assert_array_equal(x.compute(report=Path("r.json")), A.sum(0))
    (stage,) = report()["stages"]
    assert stage["equation"] == "eager" and stage["measured"]["computing"] > 0
    ct.compute({"x": x}, report="r.html")
    assert "eager" in Path("r.html").read_text()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("error", "outcome"),
    [(OSError("full"), "failed"), (KeyboardInterrupt(), "stopped")],
)
def test_a_job_that_ends_early_reports_what_it_did_and_so_does_the_next(error, outcome):
    x = ct.open("a.npy") @ A.T
    with cut(12, 6), dask.config.set(num_workers=1):
        with failing_in(13, error), pytest.raises(type(error)):
            ct.store(x, "b.npy", report="r.json")
        made = report()
        ct.store(x, "b.npy", resume=True, report="r.json")
    assert made["outcome"] == outcome
    assert made["error"].startswith(type(error).__name__)
    assert 0.25 <= made["stages"][0]["measured"]["done"] < 1
    (stage,) = report()["stages"]
    assert stage["done_before"] >= 0.25
    assert stage["done_before"] + stage["measured"]["done"] == pytest.approx(1)
    np.testing.assert_array_equal(np.load("b.npy"), A @ A.T)


def test_saved_sums_count_as_done_before():
    x = ct.open("a.npy").sum(0)
    with cut(24, 6), dask.config.set({"contractile.checkpoint-interval": 0}):
        with failing_in(7, OSError()), pytest.raises(OSError):
            ct.store(x, "b.npy")
        ct.store(x, "b.npy", resume=True, report="r.json")
    (stage,) = report()["stages"]
    assert (stage["done_before"], stage["measured"]["done"]) == (0.75, 0.25)


def test_a_stage_that_never_began_has_no_measurements():
    with apart(), failing_in(1, OSError("<b>")), pytest.raises(OSError):
        ct.compute(two_stages(), report="r.html")
    text = Path("r.html").read_text()
    assert "did not run" in text and "OSError: &lt;b&gt;" in text


@pytest.mark.parametrize("name", ["r.json", "r.html"])
def test_credentials_never_appear(name, tmp_path):
    with serving(tmp_path) as site:
        url = f"http://me:hunter2@{site.host}/a.npy?token=sesame"
        with failing_in(1, OSError(f"at {url}")), pytest.raises(OSError):
            ct.compute(ct.open(url).sum(), report=name)
    text = Path(name).read_text()
    assert text.count(f"http://{site.host}/a.npy") == 2
    assert "hunter2" not in text and "sesame" not in text


@pytest.mark.parametrize(
    ("path", "error", "words"),
    [
        ("r.txt", ValueError, "ending in .json or .html"),
        ("a.npy", ValueError, "ending in .json or .html"),
        ("", ValueError, "ending in .json or .html"),
        ("to-an-array.json", ValueError, "ending in .json or .html"),
        (True, TypeError, "must be a path"),
        ("s3://bucket/r.json", ValueError, "local file"),
        ("nowhere/r.json", FileNotFoundError, "cannot be written"),
        ("a.npy/r.json", NotADirectoryError, "cannot be written"),
        ("folder.json", IsADirectoryError, "not a file"),
        ("group/zarr.json", ValueError, "in a Zarr"),
        ("new.zarr/zarr.json", ValueError, "in a Zarr"),
        ("input.json", ValueError, "which the job reads"),
        ("output.json", ValueError, "which the job writes"),
    ],
)
def test_a_bad_path_is_refused_before_the_job_and_harms_nothing(path, error, words):
    os.mkdir("folder.json")
    zarr.create_group("group")
    os.symlink("a.npy", "to-an-array.json")
    shutil.copy("a.npy", "input.json")
    os.symlink("input.json", "linked.npy")
    os.symlink("output.json", "b.npy")

    def files():
        return {x: x.is_file() and x.read_bytes() for x in Path().rglob("*")}

    before, x = files(), ct.open("linked.npy") + ct.open("a.npy")
    with failing_in(1, AssertionError()), pytest.raises(error, match=words):
        ct.store(x, "b.npy", overwrite=True, report=path)
    assert files() == before


def test_a_file_of_references_is_an_input_too():
    Path("refs.json").write_text(text := json.dumps({"x.npy": ["a.npy"]}))
    x = ct.open("reference://x.npy::refs.json")
    np.testing.assert_array_equal(ct.compute(x, report="r.json"), A)
    with pytest.raises(ValueError, match="which the job reads"):
        ct.compute(x, report="refs.json")
    assert Path("refs.json").read_text() == text


def test_a_refused_job_keeps_the_last_report():
    Path("r.json").write_text("the last")
    with pytest.raises(FileExistsError):
        ct.store(ct.asarray(A), "a.npy", report="r.json")
    assert Path("r.json").read_text() == "the last"


def test_a_report_that_cannot_be_written_at_the_end_costs_no_result():
    with (
        mock.patch.object(Local, "write", side_effect=OSError("no space")),
        pytest.warns(RuntimeWarning, match="r.json could not be written: no space"),
    ):
        assert ct.compute(ct.asarray(A).sum(), report="r.json") == A.sum()


def test_labelled_arrays():
    x = xr.DataArray(ct.open("a.npy"), dims=("t", "x")).sum("t")
    cx.store(x, "b.nc", report="stored.json")
    np.testing.assert_array_equal(cx.compute(x, report="computed.json"), A.sum(0))
    for name in "stored.json", "computed.json":
        assert report(name)["stages"][0]["measured"]["done"] == 1


def test_the_command_gathers_all_passes_of_an_svd():
    assert (
        main(
            [
                "svd",
                "a.npy",
                "-k",
                "2",
                "--center",
                "-o",
                "b.zarr",
                "-q",
                "--report",
                "r.json",
            ]
        )
        == 0
    )
    made = report()
    assert len(made["jobs"]) > 2
    assert {x["job"] for x in made["stages"]} == set(range(1, len(made["jobs"]) + 1))


@pytest.mark.parametrize(
    "flags",
    ["--report r.txt", "--report r.html --html ./r.html", "--dry-run --report r.json"],
)
def test_the_command_refuses_a_bad_report_before_it_starts_workers(flags, capsys):
    line = f"einsum ij->j a.npy -o b.npy --workers 2 {flags}".split()
    with mock.patch.object(ct, "cluster", side_effect=AssertionError):
        assert main(line) == 2
    assert "report" in capsys.readouterr().err and os.listdir() == ["a.npy"]


def stalling_after_a_panel():
    run, calls = SliceLoop.run, []

    def stalling(*arguments, **keywords):
        if calls:
            time.sleep(600)
        calls.append(run(*arguments, **keywords))

    SliceLoop.run = stalling


@pytest.mark.slow
def test_a_worker_that_is_killed_in_a_job_stays_in_the_report(client, monkeypatch):
    (victim, pid), _ = sorted(client.run(os.getpid).items())
    client.run(stalling_after_a_panel, workers=[victim])
    add, killed = JobReport.add, []

    def killing_once_it_has_worked(self, worker, laps, shift):
        add(self, worker, laps, shift)
        if worker == victim and laps and not killed:
            killed.append(os.kill(pid, signal.SIGKILL))

    monkeypatch.setattr(JobReport, "add", killing_once_it_has_worked)
    with cut(6, 3):
        found = ct.compute(-ct.open("a.npy"), report="r.json")
    np.testing.assert_array_equal(found, -A)
    workers = {x["name"]: x for x in report()["workers"]}
    assert killed and workers[victim]["computing"] > 0
    assert report()["stages"][0]["measured"]["done"] == 1


def test_workers_in_one_process_count_once_and_tasks_are_named_by_stage():
    from distributed import Client

    options = dict.fromkeys(
        ["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0"
    )
    options |= {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with Client(n_workers=2, threads_per_worker=1, **options) as client, apart():
        ct.compute(two_stages(), report="r.json")
        made, prefixes = report(), list(client.cluster.scheduler.task_prefixes)
        assert [x["name"] for x in made["workers"]] == sorted(client.nthreads())
    for number, stage in enumerate(made["stages"], 1):
        assert stage["measured"]["tasks"] == stage["planned"]["tasks"]
        assert any(x.startswith(f"stage{number}-") for x in prefixes)
    assert number > 1 and f"stage{number}-matmul-tile" in prefixes


def test_a_workers_wrong_clock_does_not_move_its_work():
    usual = watching.JobWatch.status

    def wrong(watch):
        return usual(watch)._replace(time_of_day=time.time() + 86_400)

    with forced(eager=False), mock.patch.object(watching.JobWatch, "status", wrong):
        ct.compute(-ct.open("a.npy"), report="r.json")
    assert report()["stages"][0]["measured"]["seconds"] < 3600


def large_report(workers, tasks, stages):
    """Give a real report so many workers and stages. Worker 7 does nothing."""
    os.rename("a.npy", name := "<img src=x>\x1b.npy")
    with apart():
        ct.compute(two_stages(name), report="r.json")
    line, rng = timeline.Timeline(), np.random.default_rng(0)
    for n in range(workers):
        line.add_worker(f"tcp://{n}", 1)
        edges = np.sort(rng.random(tasks // workers + 1) * 7200).tolist()
        for k in range(len(edges) - 1) if n != 7 else ():
            line.add(f"tcp://{n}", meters.PHASES[k % 3], 1, *edges[k : k + 2])
    made = report()
    made["stages"] = made["stages"][:1] * stages
    return made | {
        "seconds": 7200,
        "workers": line.totals(),
        "timeline": line.rows(7200),
    }


def test_the_timeline_keeps_every_second_as_its_steps_grow():
    line = timeline.Timeline()
    line.add_worker("w", 4)
    for start, end in (0.001, 0.002), (0.5, 3.25), (3.25, 1000):
        line.add("w", "reading", 2, start, end)
    assert line.totals()[0]["reading"] == pytest.approx(999.501 / 2)
    shares = line.rows(1000)["rows"][0]["reading"]
    assert len(shares) <= timeline.STEPS and set(shares[1:-1]) == {0.5}


PROBE = """<script>
const all = x => [...document.querySelectorAll(x)];
const width = x => x.getBoundingClientRect().width;
document.title = JSON.stringify({
  text: document.body.innerText, images: all('img').length,
  lanes: all('.lane svg').map(x => width(x.querySelector('.reading')) / width(x)),
  colours: all('.lane:nth-child(3) path').map(x => getComputedStyle(x).fill),
  bars: all('tbody .parts div').map(
    x => [...x.children].reduce((a, b) => a + width(b), 0) / width(x)),
  overflow: document.documentElement.scrollWidth > innerWidth,
});
</script>"""


@needs_browser
def test_the_page_of_a_large_job_in_a_browser(tmp_path):
    made = large_report(workers=2000, tasks=100_000, stages=500)
    text = page.document(made)
    assert len(text) < 400_000
    seen = probed(text, PROBE, tmp_path)
    assert ("<img src=x>\\x1b.npy" in seen["text"], seen["images"]) == (True, 0)
    assert "2,000 workers" in seen["text"] and "100 longest of 500" in seen["text"]
    assert seen["lanes"] == pytest.approx([1] * timeline.MOST_ROWS, abs=0.01)
    assert len(set(seen["colours"])) == 3 and not seen["overflow"]
    times = [made["stages"][0][x]["seconds"] for x in ("planned", "measured")]
    assert seen["bars"][:2] == pytest.approx(np.divide(times, max(times)), abs=0.02)
    assert sum(x["workers"] for x in made["timeline"]["rows"]) == 2000
