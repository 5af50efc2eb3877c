"""One executable: the plan that is shown runs, and serves again with other values."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import zarr
from forcing import forced
from numpy.testing import assert_allclose, assert_array_equal
from programs import random_program

import contractile as ct
from contractile.dask_interop.inputs import from_node
from contractile.driver import eager, in_memory, tiled_plans
from contractile.driver.executable import Executable
from contractile.driver.job import Job
from contractile.ir import build
from contractile.ir.digests import Digests
from contractile.ir.interpreter import evaluate
from contractile.ir.ops.parameter import parameter
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.signatures import exchanged, signature_of
from contractile.kernels.llvm import jit

A = np.random.default_rng(0).normal(size=(40, 30))
ROUTES = {
    "eager": {},
    "NumPy": {"eager": False},
    "compiled": {"eager": False, "compile_seconds": 0},
}


def counted(owner, name):
    return mock.patch.object(owner, name, wraps=getattr(owner, name))


@pytest.fixture(params=ROUTES)
def plans(request):
    """Runs a test on each route, and returns how many plans have been made so far."""
    with (
        forced(**ROUTES[request.param]),
        counted(tiled_plans, "plan_for_budget") as tiled,
        counted(eager, "_prepared") as prepared,
    ):
        yield lambda: tiled.call_count + prepared.call_count


def test_a_loop_with_changing_scalars_is_planned_once(plans):
    x = ct.asarray(A)
    for step in range(5):
        rate = 0.9**step
        assert_array_equal(ct.compute(x * rate + step), A * rate + step, strict=True)
    assert plans() == 1


def test_scalars_change_in_epilogues_joins_and_later_stages(plans):
    def program(x, a, b):
        joined = np.concatenate([x * a, np.clip(x, -b, b)])
        gram = np.where(joined.T @ joined > a, b, joined.T @ joined / b)
        return (gram - gram.max() * a).sum(0) + b

    for a, b in [(1.5, 0.7), (-3.25, 1.1), (0.1, 4.0)]:
        assert_allclose(ct.compute(program(ct.asarray(A), a, b)), program(A, a, b))
    assert plans() == 1


def test_changing_scalars_compile_nothing_more():
    with forced(**ROUTES["compiled"]):
        ct.compute(ct.asarray(A) * 0.3 + 1)
        loops = jit._function_of.cache_info().currsize
        assert_array_equal(ct.compute(ct.asarray(A) * 0.7 + 5), A * 0.7 + 5)
    assert jit._function_of.cache_info().currsize == loops > 0


SCALARS = [3, 2, 0, -1, 1, 100, 300, -300, 2**63, 2**70, True]
SCALARS += [3.0, 2.0, 0.5, 0.0, -0.0, 0.1, 1e300, np.nan, 1j, 2 + 0j]
SCALARS += [np.int8(3), np.int8(2), np.float32(0.1), np.float64(0.1), np.uint64(7)]
FUNCTIONS = {
    "add": lambda x, s: x + s,
    "divide": lambda x, s: x / s,
    "less": lambda x, s: x < s,
    "power": lambda x, s: x**s,
    "np.power": lambda x, s: np.power(x, s),
    "where": lambda x, s: np.where(x > 1, x, s),
    "clip": lambda x, s: np.clip(x, None, s),
}


@pytest.mark.parametrize("dtype", ["i1", "f4"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_reused_plans_keep_numpys_dtypes_values_and_errors(name, dtype, plans):
    values, function = np.arange(-2, 6).astype(dtype), FUNCTIONS[name]
    for scalar in SCALARS:
        with np.errstate(all="ignore"):
            try:
                expected = function(values, scalar)
            except (OverflowError, ValueError, TypeError) as error:
                with pytest.raises(type(error)):
                    ct.compute(function(ct.asarray(values), scalar))
                continue
        if expected.dtype == object:
            continue
        found = ct.compute(function(ct.asarray(values), scalar))
        if expected.dtype.kind == "c":
            assert_allclose(found, expected, 1e-6, strict=True)
        else:
            assert_array_equal(found, expected, repr(scalar), strict=True)
            if name != "clip":  # which may take either of two zeros
                signs = [np.signbit(x[x == 0]) for x in (found, expected)]
                assert_array_equal(*signs, repr(scalar))


def test_scalars_that_were_equal_may_come_apart(plans):
    x = ct.asarray(A)
    for a, b in [(3.0, 3.0), (3.0, 4.0), (5.0, 5.0), (6.0, 3.0)]:
        assert_array_equal(ct.compute(x * a + x[::-1] * b), A * a + A[::-1] * b)
    assert plans() == 2


def test_store_reuses_its_plan_and_a_changed_scalar_is_another_job(tmp_path):
    np.save(tmp_path / "a.npy", A)
    x = ct.open(tmp_path / "a.npy")
    with forced(), counted(tiled_plans, "plan_for_budget") as planning:
        for n in range(3):
            ct.store((x * (n + 0.5)).sum(0), tmp_path / f"{n}.zarr", resume=True)
            assert_allclose(zarr.load(tmp_path / f"{n}.zarr"), (A * (n + 0.5)).sum(0))
        assert planning.call_count == 1
        ct.store((x * 2.5).sum(0), tmp_path / "2.zarr", resume=True)
        with pytest.raises((FileExistsError, ValueError), match="2.zarr"):
            ct.store((x * 0.5).sum(0), tmp_path / "2.zarr", resume=True)


def test_a_cluster_reuses_its_plans(client, tmp_path):
    with forced(), counted(tiled_plans, "plan_for_budget") as planning:
        for step in range(3):
            a, rate = A + step, 0.9**step
            result, expected = ct.matmul(a, a.T) * rate + step, a @ a.T * rate + step
            assert_allclose(ct.compute(result), expected)
            ct.store(result, tmp_path / f"{step}.npy")
            assert_allclose(np.load(tmp_path / f"{step}.npy"), expected)
    assert planning.call_count == 2


def test_binding_a_template_gives_back_the_program():
    for seed in range(40):
        program = random_program(seed)
        job = Job("compute", program(map(ct.asarray, program.inputs)), None)
        if not (signature := signature_of(roots := rewrite(job.results))).holds_data:
            marked = signature.with_scalar_parameters(roots)
            template = exchanged(marked, signature.load_parameters())
            assert signature.bound(template, signature.template()) == roots
            # A node that only the planner has made is bound anew.
            if roots[0].dtype.kind != "b":
                above = [
                    build.elementwise(np.negative, x[0]) for x in (template, roots)
                ]
                assert signature.bound(above[:1], signature.template()) == above[1:]


def test_an_unbound_parameter_has_no_values_and_no_digest():
    node = build.elementwise(np.negative, parameter(0, (3,), np.dtype("f8")))
    with pytest.raises(TypeError, match="no values until it is bound"):
        evaluate(node)
    with pytest.raises(TypeError, match="no digest until it is bound"):
        Digests(str).of(node)


def test_one_executable_runs_on_many_arrays(plans):
    x = from_node(build.elementwise(np.multiply, parameter(0, A.shape, A.dtype), 3))
    executable = Executable(Job("compute", [x], None))
    assert executable.explain().flops == A.size
    for values in (A, A + 1):
        assert_array_equal(executable.run([values])[0], values * 3)
    assert plans() == 1


def test_an_eager_job_is_explained_as_eager():
    result = np.exp(ct.matmul(A, A.T).astype("f4") / 100).sum(0)
    with counted(in_memory, "run_tiles") as run:
        plan, _ = ct.explain(result), ct.compute(result, progress=True)
    assert not run.called and "runs eagerly" in str(plan)
    assert plan.tasks == plan.bytes_moved == plan.bytes_read == plan.scratch_bytes == 0
    assert plan.flops == 2 * 40 * 40 * 30 + 3 * 40 * 40
    with forced(eager=False):
        assert ct.explain(result).flops == plan.flops
    assert ct.explain(result, memory=plan.peak_memory).tasks == 0
    assert ct.explain(result, memory=plan.peak_memory - 1).tasks > 0


def test_the_tiled_plan_that_is_shown_is_the_one_that_runs():
    a = np.ones((600, 600))
    result = ct.matmul(a, a + 1) * 0.3
    with (
        forced(),
        counted(tiled_plans, "plan_for_budget") as planning,
        counted(in_memory, "run_tiles") as run,
    ):
        plan, _ = ct.explain(result), ct.compute(result)
    assert planning.call_count == 1
    assert str(run.call_args.args[1].pipeline.explain()) == str(plan)


@pytest.mark.parametrize("length", [50, 3000, 200_000])
def test_progress_changes_no_bit(length, capsys):
    a = np.random.default_rng(0).normal(size=(length, 9)).astype("f4")
    results = np.exp(ct.asarray(a)).sum(0), ct.matmul(a.T, a)
    quiet = ct.compute(*results, progress=False)
    for progress in (None, True):
        found = ct.compute(*results, progress=progress)
        assert [x.tobytes() for x in found] == [x.tobytes() for x in quiet]
    assert capsys.readouterr().err.count("contractile: done in") == 1


def test_jobs_in_several_threads_do_not_disturb_each_other(plans):
    def job(number):
        if number % 5:
            return ct.compute((ct.asarray(A + number) * (number + 0.5)).sum(1))
        with pytest.raises(ZeroDivisionError):
            ct.compute(ct.from_function(lambda index: 1 // 0, (4,), "f8") + 1)
        return None

    with ThreadPoolExecutor(4) as pool:
        for number, found in enumerate(pool.map(job, range(40))):
            if number % 5:
                assert_allclose(found, ((A + number) * (number + 0.5)).sum(1))


def test_out_may_be_another_mapping_of_an_operands_file(tmp_path):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 24, 128, 128)) * 1.0
    np.save(path := tmp_path / "a.npy", a)
    mapped, out = (np.asarray(np.load(path, mmap_mode=x)) for x in ("r", "r+"))
    ct.expression("bij,bjk->bik", a.shape, b.shape)(mapped, b, out=out)
    assert_array_equal(out, a @ b)
