"""``ct.linalg.truncated_svd``, beside LAPACK on the whole matrix."""

import os
import signal
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from budgeted import Usage
from forcing import forced, planning_with, stages_of

import contractile as ct
from contractile.api.linalg import search, truncated
from contractile.api.linalg.passes import Passes
from contractile.driver import held_memory

K, SIDE = 8, 180
RANKS = np.arange(1.0, SIDE + 1)
SPECTRA = {
    "a power": 1 / RANKS,
    "nearly flat": 1 - RANKS / SIDE / 3,
    "equal": RANKS**0,
    "a fast fall": 0.2**RANKS,
    "a fall to 1e-12": 0.02**RANKS,
    "rank 3": 1.0 * (RANKS <= 3),
    **{f"a spike of {x:g}": np.r_[x, RANKS[1:] ** -0.2] for x in (300, 1e4, 1e9)},
    "tiny": 1e-25 / RANKS,
    "huge": 1e25 / RANKS,
}


def with_spectrum(values, dtype, rows=300):
    rng = np.random.default_rng(0)
    left, right = (rng.standard_normal((n, SIDE)) for n in (rows, SIDE))
    if np.dtype(dtype).kind == "c":
        left, right = (x + 1j * rng.standard_normal(x.shape) for x in (left, right))
    return (np.linalg.qr(left).Q * values @ np.linalg.qr(right).Q).astype(dtype)


@pytest.fixture
def passes(monkeypatch):
    """The names of the passes that have ended."""
    done = []

    def noting(usual):
        return lambda *given: [usual(*given), done.append(usual.__name__)][0]

    for name in "gram", "product":
        monkeypatch.setattr(Passes, name, noting(getattr(Passes, name)))
    return done


def prefer(monkeypatch, method):
    seconds = 0 if method == "gram" else np.inf
    monkeypatch.setattr(Passes, "gram_seconds", lambda *_: seconds)
    monkeypatch.setattr(Passes, "product_seconds", lambda *_: 1e-3)


def assert_truncation(factors, a, k, tol=1e-4):
    u, s, vt = ct.compute(*factors)
    assert (u.shape, s.shape, vt.shape) == ((len(a), k), (k,), (k, a.shape[1]))
    eps, wide = np.finfo(s.dtype).eps, np.promote_types(u.dtype, "f8")
    a, u, vt = (x.astype(wide) for x in (a, u, vt))
    wanted = np.linalg.svdvals(a)[:k]
    zero = np.where(wanted < eps * wanted[0], eps, 0) + 4e-15
    assert (abs(s - wanted) <= tol * wanted + zero * wanted[0]).all()
    for q in u, vt.T:
        assert abs(q.conj().T @ q - np.eye(k)).max() < 1e-4
    assert abs(u.conj().T @ a @ vt.conj().T - np.diag(s)).max() <= 1e-4 * wanted[0]
    short = u.T if len(a) < a.shape[1] else vt
    leading = short[range(k), abs(short).argmax(1)]
    np.testing.assert_allclose(leading, abs(leading), atol=1e-6)


@pytest.mark.parametrize("method", ["gram", "product"])
@pytest.mark.parametrize("precision", ["fF", "dD"])
@pytest.mark.parametrize("name", SPECTRA)
def test_every_value_is_within_tol(name, precision, method, passes, monkeypatch):
    prefer(monkeypatch, method)
    choice = zlib.crc32(f"{name} {precision} {method}".encode())
    a = with_spectrum(SPECTRA[name], precision[choice % 4 == 0])
    a = a.T if choice % 3 == 0 else a
    factors = ct.linalg.truncated_svd(a, K)
    assert [x.dtype for x in factors] == [a.dtype, a.real.dtype, a.dtype]
    assert passes[0] == method
    assert_truncation(factors, a, K)


@pytest.mark.parametrize("method", ["gram", "product"])
@pytest.mark.parametrize(
    ("shape", "k"),
    [((1, 1), 1), ((9, 1), 1), ((5, 40), 5), ((50, 21), 3), ((40, 40), 39)],
)
def test_a_short_side_of_few_blocks(shape, k, method, monkeypatch):
    prefer(monkeypatch, method)
    a = np.random.default_rng(0).integers(1, 9, shape, "i1")
    assert_truncation(ct.linalg.truncated_svd(a, k, tol=1e-9), a, k, 1e-9)


def test_a_matrix_of_zeros():
    assert_truncation(ct.linalg.truncated_svd(a := np.zeros((30, 50)), 2), a, 2)


def test_the_seed_decides_the_last_digits(monkeypatch):
    prefer(monkeypatch, "product")
    a = with_spectrum(SPECTRA["a power"], "f8")
    found = [ct.linalg.truncated_svd(a, K, seed=n)[2].compute() for n in (1, 1, 2)]
    assert np.array_equal(found[0], found[1]) and not np.array_equal(*found[1:])


@pytest.mark.parametrize(
    ("a", "keywords", "error", "words"),
    [
        (np.ones(5), {}, np.linalg.LinAlgError, "must be a matrix"),
        (np.ones((5, 3)), {"k": 4}, ValueError, r"k is 4.*\(5, 3\)"),
        (np.ones((5, 3)), {"k": 0}, ValueError, "k is 0"),
        (np.ones((5, 3)), {"k": 1.5}, TypeError, "k"),
        (np.ones((5, 3)), {"tol": 0}, ValueError, "tol is 0"),
        (np.ones((5, 3), np.longdouble), {}, TypeError, "unsupported"),
        ([[1, np.nan], [2, 3]], {}, np.linalg.LinAlgError, "has NaN"),
        ([[1, -np.inf], [2, 3]], {}, np.linalg.LinAlgError, "has infinity"),
        (np.broadcast_to(1.0, (10**7,) * 2), {"memory": "1GB"}, MemoryError, "lower k"),
    ],
)
def test_bad_input_is_named(a, keywords, error, words):
    with pytest.raises(error, match=f"truncated_svd.*{words}"):
        ct.linalg.truncated_svd(ct.asarray(a), **{"k": 1} | keywords)


def test_values_that_do_not_settle_are_an_error(monkeypatch):
    prefer(monkeypatch, "product")
    monkeypatch.setattr(search, "MOST_PASSES", 4)
    with pytest.raises(np.linalg.LinAlgError, match="not converge in 4 passes"):
        ct.linalg.truncated_svd(with_spectrum(SPECTRA["nearly flat"], "f8"), K)


def samples(path, rows, columns):
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((rows, 4), "f4") @ rng.standard_normal(
        (4, columns), "f4"
    )
    np.save(path, values := signal + 50 + rng.random(signal.shape, "f4"))
    return values


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def test_a_pca_reads_once_for_each_pass_inside_the_budget(passes, tmp_path):
    values = samples(tmp_path / "x.npy", 3200, 2500)
    usage = Usage(24_000_000)
    with usage.measuring():
        u, s, vt = ct.linalg.truncated_svd(standardised(ct.open(tmp_path / "x.npy")), 4)
        squares = (u * u).sum(0).compute()
    assert (
        set(passes) == {"product"} and len(passes) <= 3 and usage.peak <= usage.budget
    )
    assert usage.bytes_read <= 1.02 * (len(passes) + 2) * values.nbytes
    scores = standardised(values.astype("f8")) @ vt.compute().T
    np.testing.assert_allclose(np.linalg.norm(scores, axis=0), s.compute(), rtol=1e-4)
    np.testing.assert_allclose(squares, 1, rtol=1e-4)


def test_ten_times_the_rows_take_the_same_memory(passes):
    table = np.random.default_rng(0).random((100_000, 20), "f4")

    def repeated(at):
        return table[: at[0].stop - at[0].start, at[1]].copy()

    def peak(rows):
        x = ct.from_function(repeated, (rows, 20), "f4")
        with (usage := Usage()).measuring():
            ct.linalg.truncated_svd(x, 1)
        return usage.peak

    assert peak(1_500_000) <= 1.2 * peak(150_000) <= Usage.budget
    assert passes == ["gram", "gram"]


def test_a_reduction_too_large_for_memory_is_computed_once(monkeypatch, passes):
    prefer(monkeypatch, "product")
    monkeypatch.setattr(held_memory, "room", lambda budget: 0)
    a, made = with_spectrum(SPECTRA["a power"], "f8"), []
    x = ct.from_function(lambda at: made.append(a[at].size) or a[at], a.shape, a.dtype)
    days = np.arange(len(a)) % 10
    with forced(eager=False, materialised_share=0):
        anomalies = x - ct.group_reduce(x, days, "mean", size=10)[days]
        usual, _, _ = ct.linalg.truncated_svd(anomalies, K)
        with_the_means_in_memory = sum(made)
        made.clear(), passes.clear()
        monkeypatch.setattr(truncated, "_STATISTICS_SHARE", 0)
        u, s, _ = ct.linalg.truncated_svd(anomalies, K)
    assert len(passes) > 2 and sum(made) <= with_the_means_in_memory
    expected = a - a.reshape(-1, 10, SIDE).mean(0)[days]
    np.testing.assert_allclose(s, np.linalg.svdvals(expected)[:K], rtol=1e-4)
    with forced(eager=False, materialised_share=0):
        np.testing.assert_allclose(u, usual, atol=1e-9)


@pytest.mark.parametrize("saved", [False, True])
def test_the_vectors_are_the_same_job_in_every_run(monkeypatch, tmp_path, saved):
    folder = tmp_path / "passes" if saved else None
    monkeypatch.setattr(held_memory, "room", lambda budget: 0)
    monkeypatch.setattr(truncated, "_STATISTICS_SHARE", 0)
    a = samples(tmp_path / "x.npy", 200, 30)
    x, days = ct.open(tmp_path / "x.npy"), np.arange(len(a)) % 10
    with forced(eager=False, materialised_share=0):
        anomalies = x - ct.group_reduce(x, days, "mean", size=10)[days]
        for _ in range(2):
            u, _, _ = ct.linalg.truncated_svd(anomalies, 2, checkpoint=folder)
            ct.store(u, tmp_path / "u.npy", resume=True)
        # Without a checkpoint, they read the means that the search stored.
        assert any("by group" in str(stage) for stage in stages_of(u)) == saved
    np.testing.assert_allclose(np.load(tmp_path / "u.npy"), u, atol=1e-6)


def test_vectors_of_a_function_are_not_taken_for_an_earlier_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(held_memory, "room", lambda budget: 0)
    monkeypatch.setattr(truncated, "_STATISTICS_SHARE", 0)
    a = samples(tmp_path / "x.npy", 200, 30)
    x, days = ct.from_function(a.__getitem__, a.shape, a.dtype), np.arange(len(a)) % 10
    with forced(eager=False, materialised_share=0):
        for _ in range(2):
            means = ct.group_reduce(x, days, "mean", size=10)[days]
            u, _, _ = ct.linalg.truncated_svd(means, 2)
            with pytest.raises(ValueError, match="pass job_id="):
                ct.store(u, tmp_path / "u.npy", resume=True)
            ct.store(u, tmp_path / "u.npy", resume=True, job_id="first")
    np.testing.assert_allclose(np.load(tmp_path / "u.npy"), u, atol=1e-6)


def test_a_slow_matrix_that_fits_is_made_once(monkeypatch, passes):
    monkeypatch.setattr(Passes, "gram_seconds", lambda *_: np.inf)
    monkeypatch.setattr(Passes, "product_seconds", lambda *_: 10)
    a, made = with_spectrum(SPECTRA["a power"], "f8"), []
    x = ct.from_function(lambda at: made.append(a[at].size) or a[at], a.shape, a.dtype)
    ct.linalg.truncated_svd(x, K)
    assert sum(made) == a.size and len(passes) > 2


def test_on_a_cluster_a_slow_matrix_is_read_once_and_stays_on_the_workers(
    client, tmp_path, monkeypatch, passes
):
    monkeypatch.setattr(Passes, "gram_seconds", lambda *_: np.inf)
    monkeypatch.setattr(Passes, "product_seconds", lambda *_: 10)
    monkeypatch.setattr(client, "scatter", None)  # Nothing large leaves the driver.
    a, log = with_spectrum(SPECTRA["a power"], "f8"), tmp_path / "log"

    def read(at):
        with log.open("ab") as file:
            file.write(bytes(a[at].size))
        return a[at]

    _, s, _ = ct.linalg.truncated_svd(ct.from_function(read, a.shape, a.dtype), K)
    assert log.stat().st_size == a.size and len(passes) > 2
    np.testing.assert_allclose(s.compute(), SPECTRA["a power"][:K], 1e-4)


def test_a_checkpoint_serves_only_its_own_job(tmp_path, passes):
    path, folder = tmp_path / "x.npy", tmp_path / "passes"
    values = samples(path, 200, 30)

    def call(k=2):
        return ct.linalg.truncated_svd(ct.open(path) - 50, k, checkpoint=folder)

    call()
    count = len(passes)
    assert_truncation(call(), values - 50, 2)
    assert len(passes) == count
    with pytest.raises(ValueError, match="another job, since k differs"):
        call(3)
    np.save(path, values + 1)
    with pytest.raises(ValueError, match="another job, since the state of input 0"):
        call()
    made = ct.from_function(values.__getitem__, values.shape, values.dtype)
    with pytest.raises(ValueError, match=r"truncated_svd: .*pass job_id="):
        ct.linalg.truncated_svd(made, 2, checkpoint=tmp_path / "other")


def test_an_input_that_changes_between_passes_is_an_error(tmp_path, monkeypatch):
    values, product = samples(path := tmp_path / "x.npy", 200, 60), Passes.product
    prefer(monkeypatch, "product")

    def changing(passes, block, is_first):
        result = product(passes, block, is_first)
        if is_first:
            np.save(path, values[::-1])
        return result

    monkeypatch.setattr(Passes, "product", changing)
    with pytest.raises(OSError, match="has changed"):
        ct.linalg.truncated_svd(ct.open(path), 2)


def pca_on_workers():
    """Run in a process of its own. A worker is killed inside the second pass, and then
    the driver at the start of the fourth."""
    Passes.gram_seconds, product, count = lambda *_: np.inf, Passes.product, [0]

    def counted(*arguments):
        count[0] += 1
        if count[0] == 2:
            client.run(die_in_the_next_task, workers=[min(client.nthreads())])
        elif count[0] == 4:
            children = [x.pid for x in psutil.Process().children(recursive=True)]
            print(*children, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return product(*arguments)

    Passes.product = counted
    with ct.cluster(workers=2, threads=1) as client, planning_with(in_quarters):
        ct.linalg.truncated_svd(standardised(ct.open("x.npy")), K, checkpoint="passes")


def in_quarters(sizes):
    return (tuple(n // 4 if n == 4000 else n for n in sizes),) * 3


def die_in_the_next_task():
    def die(*_, **__):
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    ct.kernels.SliceLoop.run = die


def test_a_pca_outlives_a_worker_and_resumes_after_sigkill(
    tmp_path, monkeypatch, passes
):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", values := with_spectrum(RANKS**-0.3, "f4", rows=4000) + 1)
    here = Path(__file__).parent
    paths = os.pathsep.join(map(str, [here, here.parent]))
    code = "import test_truncated_svd as t; t.pca_on_workers()"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": paths},
        stdout=subprocess.PIPE,
    ) as driver:
        for orphan in driver.stdout.readline().split():
            with suppress(ProcessLookupError):
                os.kill(int(orphan), signal.SIGKILL)
    assert driver.returncode == -signal.SIGKILL and Path("killed").exists()

    prefer(monkeypatch, "product")
    x, usage = standardised(ct.open("x.npy")), Usage(10**9)
    with dask.config.set(num_workers=1), usage.measuring():
        factors = ct.linalg.truncated_svd(x, K, checkpoint="passes")
    resumed = len(passes)
    assert len(usage.plans) == resumed  # The statistics were not computed again.
    ct.linalg.truncated_svd(x, K)
    assert resumed == len(passes) - resumed - 3 > 0
    assert_truncation(factors, standardised(values.astype("f8")), K, 2e-4)
