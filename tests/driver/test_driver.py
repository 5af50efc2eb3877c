"""The driver on real workers, and what it shows while it runs."""

import os
import re
import sys
import time
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from forcing import forced_plans, smallest_tiles, stages_of
from strategies import assert_same

import contractile as ct
from contractile.driver import progress
from contractile.kernels import SliceLoop


def values(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape) * 1.0


@pytest.mark.filterwarnings("error:Sending large graph")
@pytest.mark.parametrize(
    ("memory", "home"), [("1GB", "memory"), ("80MB", "tasks"), ("30MB", "stored")]
)
def test_a_large_array_reaches_workers_outside_the_graph(
    client, memory, home, tmp_path
):
    a, b = values(1500, 2000), values(2000, 30)
    result = ct.matmul(a, b, memory=memory)
    assert stages_of(result)[0].stage_ir.inputs[0].layout.home == home
    with dask.config.set({"contractile.scratch": tmp_path}):
        assert_same(ct.compute(result), a @ b)
    assert not os.listdir(tmp_path)


def test_persisted_blocks_are_multiplied_where_they_lie(client):
    rng = da.random.default_rng(0)
    x = rng.integers(-3, 4, (16, 500, 500), chunks=(2, 500, 500)).astype("f8").persist()
    expected = np.einsum("bij,bij->b", *[x.compute()] * 2)

    def received():
        logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
        return sum(entry["total"] for log in logs.values() for entry in log)

    before, result = received(), ct.einsum("bij,bij->b", x, x)
    assert ct.explain(result).bytes_moved == expected.nbytes
    assert_same(ct.compute(result), expected)
    assert received() - before < x.nbytes / 4


@pytest.mark.parametrize("blocks", [4, 8, 12, 32])
def test_no_plan_moves_blocks_that_are_needed_one_at_a_time(client, blocks):
    for side in (500, 700, 1500):
        x = da.zeros((2 * blocks, side, side), chunks=(2, side, side)).map_blocks(abs)
        result = ct.einsum("bij,bij->b", x, x)
        assert ct.explain(result).bytes_moved == result.nbytes


def test_chains_sparse_operands_and_every_target_on_workers(client, tmp_path):
    a, w = values(30, 20), scipy.sparse.csr_array(np.triu(values(20, 20)))
    inner, expected = (lambda: ct.matmul(a, w)), (a @ w / 2).T @ (a @ w)
    for seed, target in enumerate([tmp_path / "a.npy", tmp_path / "a.zarr", None]):
        target = target or zarr.zeros((20, 20), chunks=(6, 7))  # in this process only
        with forced_plans(seed):
            ct.store(ct.matmul((inner() / 2).T, inner()), target)
        assert_same(ct.compute(ct.einsum("ij", target)), expected)


@pytest.mark.parametrize("hidden", ["a.npy", "out.zarr"])
def test_a_path_that_workers_cannot_see_is_refused(client, hidden, tmp_path):
    """/proc/self/cwd is another folder in each process, as /tmp is on each host."""
    if sys.platform != "linux":
        pytest.skip("needs /proc")
    np.save(tmp_path / "a.npy", values(5, 5))
    paths = {name: f"{tmp_path}/{name}" for name in ("a.npy", "out.zarr")}
    paths[hidden] = f"/proc/self/cwd/{hidden}"
    with (
        pytest.MonkeyPatch.context() as patch,
        mock.patch("os.path.realpath", lambda path, **_: os.path.abspath(path)),
    ):
        patch.chdir(tmp_path)
        with pytest.raises(FileNotFoundError, match=f"worker .* cannot see.*{hidden}"):
            ct.store(ct.matmul(paths["a.npy"], np.eye(5)), paths["out.zarr"])
    assert os.listdir(tmp_path) == ["a.npy"]


def test_tasks_have_names_for_the_dashboard():
    with smallest_tiles():
        keys = dict(ct.matmul(values(2, 4), values(4, 2)).dask)
    names = {dask.utils.key_split(key) for key in keys}
    roles = {f"stage1-matmul-{x}" for x in ("partial", "sum", "tile")}
    assert names == {"operand", "matmul", *roles}


@pytest.fixture
def slow_job(monkeypatch, tmp_path):
    run = SliceLoop.run

    def slow(*arguments, **keywords):
        time.sleep(0.03)
        run(*arguments, **keywords)

    monkeypatch.setattr(SliceLoop, "run", slow)
    monkeypatch.setattr(progress, "BAR_SECONDS", 0.05)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.05)
    with smallest_tiles(), dask.config.set(num_workers=2):
        np.save(tmp_path / "a.npy", values(8, 8))
        yield ct.matmul(tmp_path / "a.npy", values(8, 8) + 1)


LINE = (
    r"contractile: \d\d:\d\d:\d\d \d+%, stage 1 of 1, "
    r"[\d.]+ k?B of [\d.]+ k?B read, \d\d:\d\d left"
)
SUMMARY = r"contractile: done in [\d.]+ s, [\d.]+ k?FLOP/s, peak memory [\d.]+ [MG]B"


def test_a_log_gets_plain_lines_and_a_summary(slow_job, capsys):
    ct.compute(slow_job, progress=True)
    *lines, summary = capsys.readouterr().err.splitlines()
    assert re.match(SUMMARY, summary)
    assert re.fullmatch(LINE, lines[-1])
    shares = [int(re.search(r"(\d+)%", line)[1]) for line in lines]
    assert shares == sorted(shares)
    assert shares[-1] > 40


def test_a_terminal_gets_a_bar(slow_job, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    ct.compute(slow_job, progress=True)
    shown = capsys.readouterr().err
    assert re.search(r"\r\[#+ +\] +\d+%, stage 1 of 1, .* read, [\d:]+ left", shown)
    assert shown.count("\n") == 1


@pytest.mark.parametrize("asked", [None, False])
def test_a_short_job_is_silent(slow_job, asked, capsys):
    ct.compute(slow_job, progress=asked)
    assert capsys.readouterr() == ("", "")


def test_the_summary_on_workers(client, capsys):
    ct.compute(ct.matmul(values(8, 8), values(8, 8)), progress=True)
    assert re.search(SUMMARY, capsys.readouterr().err)
