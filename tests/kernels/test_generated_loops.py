"""Generated loops give what NumPy gives, are few, and are kept on disk."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from formula_cases import (
    DTYPES,
    assert_same,
    check_evaluate,
    check_fold,
    evaluate,
    fold,
    folded,
    formula_of,
    pick,
    random_formula,
    random_shape,
    random_values,
    reducer_named,
    values_of,
)

from contractile.ir import Slot, astype, build, interpreter
from contractile.ir.reducers import Sum, TopK, Variance
from contractile.kernels import Workspace
from contractile.kernels.command_buffers import AT_ONCE
from contractile.kernels.llvm import (
    backend,
    code_cache,
    folds,
    formula_parts,
    jit,
    launches,
    loading,
    transposes,
)
from contractile.kernels.llvm.formula_parts import compiles
from contractile.kernels.numpy import blocked_loops

X, Y, Z = map(Slot, range(3))
PRODUCT = (np.multiply, X, Y)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(launches, "_PIECE_BYTES", 8192)
    monkeypatch.setattr(blocked_loops, "BUFFER_BYTES", 8192)
    monkeypatch.setattr(folds, "_VISITS", 2)
    forget_plans()
    with np.errstate(all="ignore"):
        yield
    forget_plans()


def forget_plans():
    blocked_loops.plan_blocked_loop.cache_clear()
    launches.plan_launch.cache_clear()


def test_random_formulas_and_reductions():
    dtypes = [*DTYPES, *[np.dtype("f4"), np.dtype("f8")] * 4]
    names = ["sum", "sum", "min", "max", "var", "argmin", "argmax", "topk"]
    for seed in range(21):
        rng = np.random.default_rng(seed)
        formula = random_formula(rng, dtypes, 6)
        shape = random_shape(rng, (2, 3, 5, 17, 70, 131), 20_000)
        if seed % 3:
            check_fold(rng, formula, shape, [names[seed % 8]], compiled=True, most=1)
        else:
            check_evaluate(rng, formula, shape, compiled=True)


def every_operation(dtype):
    """One formula, whose third input says which operation gives its value."""
    unary = """negative positive absolute fabs square sqrt reciprocal floor ceil trunc
    rint invert isnan isinf isfinite logical_not conjugate real imag round nan_to_num"""
    binary = """add subtract multiply divide maximum minimum fmax fmin equal not_equal
    less less_equal greater greater_equal logical_and logical_or logical_xor bitwise_and
    bitwise_or bitwise_xor"""
    options = [(getattr(np, name), X) for name in unary.split()]
    options += [(getattr(np, name), X, Y) for name in binary.split()]
    options += [(astype, X, other) for other in DTYPES]
    options += [(np.where, X, Y, 1), (np.clip, X, 1, Y), (np.power, X, 2)]
    options += [(np.divide, X, 8), (np.divide, X, 3), (np.add, X, 0.1)]
    wide = np.dtype("c16" if dtype.kind == "c" else "f8")
    calls, last = [], 0
    for call in options:
        try:
            alone = formula_of([dtype, dtype], call)
        except TypeError:
            continue
        if formula_parts.stages(alone).head is None:
            n = 3 + len(calls)
            calls += [call, (astype, Slot(n), wide), (np.equal, Z, n // 4)]
            calls.append((np.where, Slot(n + 2), Slot(n + 1), last))
            last = Slot(n + 3)
    return formula_of([dtype, dtype, "u1"], *calls), len(calls) // 4


@pytest.mark.parametrize("dtype", [np.dtype(x) for x in "?bHlLfdD"], ids=str)
def test_every_operation_is_exact(dtype):
    formula, count = every_operation(dtype)
    assert count >= 15
    assert formula_parts.stages(formula).head is None
    values = np.arange(-3, 4).astype(dtype)
    if dtype.kind in "iu":
        limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        values = np.concatenate([values, limits])
    elif dtype.kind == "c":
        values = np.append(values + 1j * values[::-1] ** 2, np.nan)
    elif dtype.kind == "f":
        values = np.append(values / 2, [np.nan, np.inf, -np.inf, 1e38]).astype(dtype)
    grids = np.meshgrid(values, values, np.arange(count, dtype="u1"))
    arrays = [x.ravel() for x in grids]
    out = np.empty(arrays[0].shape, formula.dtype)
    evaluate(formula, arrays, out, Workspace(), True)
    np.testing.assert_array_equal(out, values_of(formula, arrays))


@pytest.mark.parametrize(
    ("shapes", "axes", "dtype"),
    [
        ([(500, 3, 3, 1), (500, 1, 3, 3)], (2,), "f8"),
        ([(500, 4, 4, 1), (500, 1, 4, 4)], (2,), "c16"),
        ([(50, 16, 16, 1), (50, 1, 16, 16)], (2,), "i4"),
        ([(1, 3, 3), (500, 1, 3)], (2,), "f4"),
        ([(500, 12), (500, 12)], (1,), "f8"),
        ([(500, 6, 1), (500, 1, 6)], (), "f8"),
        ([(500, 3, 1), (500, 1, 5)], (0,), "c8"),
        ([(300, 20, 3), (300, 20, 3)], (0, 2), "f4"),
        ([(9, 4200), (9, 1)], (0,), "f4"),
    ],
)
def test_small_contractions(shapes, axes, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    a, b = (rng.integers(-9, 9, (2, *shape)) for shape in shapes)
    a, b = (
        (x[0] + 1j * x[1] if dtype.kind == "c" else x[0]).astype(dtype) for x in (a, b)
    )
    want = (a * b).sum(axes, dtype)
    state = np.full(want.shape, 77, dtype)
    given = formula_of([dtype] * 2, PRODUCT), [a, b], axes, Sum(), (state,)
    for times in (1, 2):
        fold(*given, [0] * len(axes), [0] * len(axes), Workspace(), True, times == 1)
        np.testing.assert_array_equal(state, times * want)


@pytest.mark.parametrize("name", ["sum", "max", "var", "argmin"])
@pytest.mark.parametrize("axes", [(0,), (0, 1)])
def test_numpy_works_between_generated_parts(name, axes):
    rng, dtype = np.random.default_rng(1), np.dtype("f4")
    calls = (np.subtract, X, Y), (np.arctan, Z), (np.multiply, Slot(3), X)
    formula = formula_of([dtype] * 2, *calls)
    arrays = [
        rng.integers(-9, 9, shape).astype(dtype) for shape in [(300, 70), (300, 1)]
    ]
    if name != "sum":
        arrays[0][pick(rng, range(300)), 5] = np.nan
    reducer = reducer_named(name, skip_nan=name in ("max", "var"))
    result = np.dtype(np.intp) if name == "argmin" else dtype
    got = folded(rng, formula, arrays, axes, reducer, result, compiled=True, most=1)
    node = build.reduce(build.load(values_of(formula, arrays)), axes, reducer, result)
    assert_same(got, interpreter.evaluate(node), 10)


def test_lengths_and_scalars_make_no_new_loop():
    rng, dtype = np.random.default_rng(0), np.dtype("i2")
    before = jit._function_of.cache_info().misses
    for scalar, shape in enumerate([(40, 100), (3, 1000), (900, 33), (2, 17)]):
        formula = formula_of([dtype] * 2, PRODUCT, (np.bitwise_xor, Z, scalar))
        a, b = (
            random_values(rng, shape, dtype),
            random_values(rng, (1, shape[1]), dtype),
        )
        out = np.empty(shape, dtype)
        evaluate(formula, [a, b], out, Workspace(), True)
        np.testing.assert_array_equal(out, a * b ^ scalar)
    assert jit._function_of.cache_info().misses == before + 1


def test_what_numpy_does_alone_is_not_compiled():
    assert not compiles(formula_of(["f4"], (np.sin, X)), None)
    assert not compiles(formula_of(["f2"], (np.add, X, X)), Sum())
    assert not compiles(formula_of(["f4"]), TopK(k=300))
    assert compiles(formula_of(["f4"]), Variance())


JOB = """
import numpy as np
from contractile.ir.reducers import Max
from contractile.ir.formula import Formula
from contractile.kernels import Workspace, backend_for
from contractile.kernels.llvm import code_cache

x, best = np.arange(6000.0).reshape(60, 100), np.empty(60)
given = Formula((x.dtype,)), [x], (1,), Max(), (best,), [0], [100]
backend = backend_for(generated=True, cache=code_cache._chosen)
backend.executor(Workspace()).fold(*given, fresh=True)
assert (best == x.max(1)).all()
"""


@pytest.fixture
def run_anew(monkeypatch):
    """Runs the job as if it were this process's first, and says if it compiled."""

    def run():
        forget_plans()
        engine = jit._engine.__wrapped__()
        with (
            mock.patch.object(jit, "_function_of", jit._function_of.__wrapped__),
            mock.patch.object(jit, "_engine", lambda: engine),
            mock.patch.object(jit, "_compile", wraps=jit._compile) as compile_,
        ):
            exec(JOB, {})
        forget_plans()
        return compile_.called

    return run


def test_workers_share_a_cache_and_survive_its_damage(tmp_path, monkeypatch, run_anew):
    monkeypatch.setattr(code_cache, "_chosen", str(tmp_path))
    job = f"from {code_cache.__name__} import keep_in; keep_in({str(tmp_path)!r}){JOB}"
    workers = [subprocess.Popen([sys.executable, "-c", job]) for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert not run_anew()
    (code,) = (tmp_path / "contractile").iterdir()
    code.write_bytes(code.read_bytes()[:100])
    assert run_anew()
    assert not run_anew()


def test_a_loop_is_compiled_in_memory_without_a_folder(tmp_path, monkeypatch, run_anew):
    (tmp_path / "file").touch()
    monkeypatch.setattr(code_cache, "_chosen", str(tmp_path / "file" / "cache"))
    assert run_anew()
    assert run_anew()


def test_numpy_stands_in_for_a_missing_compiler(tmp_path, monkeypatch, run_anew):
    monkeypatch.setattr(code_cache, "_chosen", str(tmp_path))
    monkeypatch.delitem(sys.modules, jit.__name__)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(backend, "compiler", loading.compiler.__wrapped__)
    assert backend.compiler() is None
    assert not run_anew()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8", "c8", "c16"])
def test_transposing_copies_fill_the_target_and_nothing_beside_it(dtype):
    rng = np.random.default_rng(0)
    for shape in [(4, 5), (19, 300), (131, 67), (70, 3, 41), (5, 33, 3, 290)]:
        source = rng.integers(1, 100, shape[::-1]).astype(dtype).T
        source = source * (1 + 2j) if source.dtype.kind == "c" else source
        for values in (source, source[..., ::-1], source[..., :1]):
            around = np.zeros([n + 2 for n in shape], dtype)
            out = around[(slice(1, -1),) * len(shape)]
            assert transposes.copy(out, values, AT_ONCE)
            np.testing.assert_array_equal(
                around, np.pad(np.broadcast_to(values, shape), 1)
            )


@pytest.mark.parametrize("dtype", ["c16", "c8", "f8", "i2"])
@pytest.mark.parametrize("tile", [(2, 3), (6, 3), (2, 7)])
def test_short_rows_of_odd_length_with_gaps_between_them(dtype, tile):
    x = np.arange(5 * 8 * 9).reshape(5, 8, 9).astype(dtype)
    box, out = (..., slice(tile[0]), slice(tile[1])), np.zeros_like(x)
    evaluate(
        formula_of([x.dtype], (np.add, X, X)), [x[box]], out[box], Workspace(), True
    )
    expected = np.zeros_like(x)
    expected[box] = 2 * x[box]
    assert_same(out, expected)


def test_ranks_of_values_that_repeat_along_the_axis():
    formula = formula_of(["f8", "f8"], (np.negative, X))
    arrays = [np.arange(5.0)[:, None], np.zeros((5, 40))]
    rng, reducer = np.random.default_rng(0), TopK(k=3)
    found = folded(rng, formula, arrays, (1,), reducer, formula.dtype, True, 1)
    assert_same(found, -np.arange(5.0)[:, None].repeat(3, 1))


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ([(9, 3, 1, 1100), (9, 1, 3, 1100)], (0, 3)),
        ([(3, 1, 2, 2500), (1, 3, 2, 2500)], (2,)),
        ([(70, 2500), (1, 2500)], (1,)),
    ],
)
def test_an_input_that_repeats_is_taken_a_piece_at_a_time(shapes, axes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, x) * 1.0 for x in shapes)
    formula, expected = formula_of([a.dtype] * 2, PRODUCT), (a * b).sum(axes)
    state, sizes = np.empty_like(expected), [(a * b).shape[x] for x in axes]
    given = axes, Sum(), (state,), (0,) * len(axes), tuple(sizes)
    with mock.patch.object(launches, "compiled", wraps=launches.compiled) as compiled:
        fold(formula, [a, b], *given, Workspace(), True, fresh=True)
    assert compiled.call_args.args[1].pieced
    assert_same(state, expected)
