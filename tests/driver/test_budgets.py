"""Whole programs keep to their budget and their plan, by measuring a process.

Run as a script, this measures one of them.
"""

import itertools
import json
import subprocess
import sys
import warnings

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from measured import reset_peak, status

import contractile as ct

BUDGET = 50_000_000


def values(*shape, dtype="f8"):
    return np.random.default_rng(shape).integers(-2, 3, shape, "int8").astype(dtype)


def reduced_product(x):
    return (values(300, 32, dtype="f4") @ x.T).max(1)


def many_terms(t2):
    def paired(x):
        return x + x.transpose(1, 0, 3, 2)

    factors = values(16, 90, 90)
    return sum(
        paired(0.5 * np.einsum("ac,ijcb->ijab", f, t2, optimize=True)) for f in factors
    )


def used_twice(g):
    return np.einsum("iajb,iajb->", g, 2 * g - g.transpose(0, 3, 2, 1))


def fock(v):
    d = values(64, 64)
    return 2 * np.einsum("pqrs,rs->pq", v, d) - np.einsum("prqs,rs->pq", v, d)


def fock_of_blocks(v):
    if isinstance(v, ct.Array):
        v = ct.asarray(
            da.from_array(np.load("x.npy", mmap_mode="r"), (1, 64, 64, 64)).map_blocks(
                np.copy
            )
        )
    return fock(v)


def triples(g):
    w = np.einsum("ijad,kdbc->ijkabc", values(5, 5, 40, 40), g, optimize=True)
    orders = itertools.permutations(range(3))
    total = sum(w.transpose(*x, *(3 + n for n in x)) for x in orders)
    o, v = (g[:, 0, 0, 0] * 0 + np.arange(5.0)), g[0, 0, 0] * 0 + np.arange(20.0, 60)
    gap = (o[:, None, None] + o[:, None] + o)[..., None, None, None]
    return (total**2 / (gap - v[:, None, None] - v[:, None] - v)).sum()


def statistics(x):
    return np.stack([x.mean(0), x.std(0), x.max(0), x.argmin(0), (x * x).sum(0)])


def softmax_layers(x):
    scores = np.maximum(x @ values(32, 512, dtype="f4"), 0) / 64
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights / weights.sum(1, keepdims=True)) @ values(512, 4, dtype="f4")


# Each has its input's shape and dtype, and the most passes that it may take over it.
PROGRAMS = {
    reduced_product: ((400_000, 32), "f4", 1),
    many_terms: ((28, 28, 90, 90), "f8", 2),
    used_twice: ((12, 300, 12, 300), "f8", 2),
    fock: ((64,) * 4, "f8", 1),
    fock_of_blocks: ((64,) * 4, "f8", 1),
    triples: ((5, 40, 40, 40), "f8", None),
    statistics: ((400_000, 40), "f8", 1),
    softmax_layers: ((100_000, 32), "f4", 1),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda x: x.__name__)
def test_a_program_keeps_to_its_plan(program, tmp_path):
    shape, dtype, passes = PROGRAMS[program]
    np.save(tmp_path / "x.npy", x := values(*shape, dtype=dtype))
    command = [sys.executable, __file__, program.__name__]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert found["peak"] <= found["planned"] <= BUDGET, found["plan"]
    assert found["written"] < 10_000, found["plan"]
    assert passes is None or found["read"] <= 1.05 * passes * x.nbytes, found["plan"]
    if program is not fock_of_blocks:
        assert found["read"] == pytest.approx(found["to read"], rel=0.1), found["plan"]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), program(x), 1e-4, 1e-4)
    (tmp_path / "x.npy").unlink()  # pytest would keep it


def bytes_read_here():
    return psutil.Process().io_counters().read_chars


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_threads_of_a_worker_read_each_panel_once(tmp_path):
    a, b = values(5000, 5000, dtype="f4"), values(5000, 5001, dtype="f4")
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    with ct.cluster(workers=2, threads=2) as client:
        product = ct.matmul(tmp_path / "a.npy", tmp_path / "b.npy", memory="50MB")
        ct.compute(product[:2, :2])  # The workers import what they need.
        plan = ct.driver.explain_store(
            product, tmp_path / "c.npy", memory=None, overwrite=False, resume=False
        )
        assert "tasks of 2 threads" in str(plan)
        before = sum(client.run(bytes_read_here).values())
        ct.store(product, tmp_path / "c.npy")
        read = sum(client.run(bytes_read_here).values()) - before
    assert read == pytest.approx(plan.bytes_read, rel=0.1)
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy")[::97], a[::97] @ b)
    for path in tmp_path.iterdir():
        path.unlink()  # pytest would keep it


def test_the_plan_is_of_the_whole_program(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (10**6, 128))
    scores = ct.matmul(
        np.ones((300, 128), "f4"), ct.open(tmp_path / "x.npy").T, memory="50MB"
    )
    for result in (scores.max(1), scores.argtopk(10, axis=1), da.exp(scores).max(1)):
        plan = ct.explain(result)
        assert 2 * 300 * 128e6 <= plan.flops < 1.02 * 2 * 300 * 128e6
        assert plan.peak_memory <= 50e6
        assert (plan.bytes_read, plan.scratch_bytes) == (pytest.approx(512e6, 0.01), 0)
        assert str(tmp_path / "x.npy") in str(plan)
        assert str(tmp_path / "x.npy") in plan._repr_html_()
    assert ct.explain(scores.max(1), scores.sum(0), memory="30MB").peak_memory <= 30e6


def test_what_the_plan_cannot_see_is_named_and_warned_of():
    x = ct.asarray(da.ones((3000, 1000), chunks=500).cumsum(0)).sum()
    words = " ".join(str(ct.explain(x)).split())
    assert "Dask computes the blocks of cumsum" in words
    assert "the figures leave out" in words
    with pytest.warns(
        RuntimeWarning, match="cumsum.* 24 MB .* budget of 20 MB"
    ) as seen:
        assert ct.compute(x, memory="20MB") == 1000 * 3000 * 3001 / 2
    assert seen[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        ct.compute(x)
        ct.compute(x, memory="1GB")


def test_the_summary_counts_neither_the_interpreter_nor_the_result(capsys):
    ct.compute(
        ct.matmul(values(4000, 8), values(8, 4000)), progress=True, memory="30MB"
    )
    assert float(capsys.readouterr().err.split("peak memory ")[1].split()[0]) <= 30


def measure(name):
    warnings.simplefilter("error")
    ct.compute(
        ct.open("x.npy")[:1].max(), ct.matmul(np.eye(300), np.eye(300)), memory=BUDGET
    )
    result = globals()[name](ct.open("x.npy"))
    plan, process = ct.explain(result, memory=BUDGET), psutil.Process()
    before, io = reset_peak(), process.io_counters()
    array = ct.compute(result, memory=BUDGET, progress=False)
    peak, now = status("VmHWM") - before - array.nbytes, process.io_counters()
    np.save("y.npy", array)
    figures = {
        "read": now.read_chars - io.read_chars,
        "written": now.write_chars - io.write_chars,
        "to read": plan.bytes_read,
    }
    print(
        json.dumps(
            {"peak": peak, "planned": plan.peak_memory, "plan": str(plan)} | figures
        )
    )


if __name__ == "__main__":
    with dask.config.set(num_workers=2):
        measure(sys.argv[1])
