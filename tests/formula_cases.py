"""Random formulas and arrays, and what the interpreter makes of them."""

import warnings
from dataclasses import fields
from itertools import pairwise, product
from math import prod

import numpy as np
import scipy.special

from contractile.ir import Call, Slot, astype, build, interpreter
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    ArgTopK,
    Max,
    Min,
    Product,
    Sum,
    SumExp,
    TopK,
    Variance,
)
from contractile.kernels import Workspace, backend_for
from contractile.kernels.llvm.executors import MixedInterpreter
from contractile.kernels.numpy import reducer_states

DTYPES = [np.dtype(x) for x in "?bBhHiIlLefdgFD"]
UNARY = [
    *(np.negative, np.absolute, np.square, np.sqrt, np.exp, np.isnan, np.isfinite),
    *(np.logical_not, np.invert, np.floor, np.rint, np.sign, np.conjugate, np.real),
    *(np.imag, np.round, np.nan_to_num, np.isinf, np.ceil, scipy.special.expit),
]
BINARY = [
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.fmax),
    *(np.fmin, np.less, np.greater_equal, np.equal, np.not_equal, np.logical_and),
    *(np.logical_xor, np.bitwise_or, np.floor_divide, np.add, np.multiply),
]
SCALARS = [0, 1, 2, -3, 300, True, 0.5, -0.0, np.nan, np.inf, np.float32(2), np.int8(3)]


def pick(rng, options):
    return options[rng.integers(len(options))]


def formula_of(inputs, *calls):
    """Each call is a function with its arguments, and perhaps a dict of keywords."""
    values, operations = [np.ones(1, x) for x in inputs], []
    for function, *arguments in calls:
        keywords = arguments.pop() if isinstance(arguments[-1], dict) else {}
        call = Call(function, tuple(arguments), tuple(keywords.items()))
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            values.append(call(values))
        operations.append(Operation(call, values[-1].dtype))
    return Formula(tuple(map(np.dtype, inputs)), tuple(operations))


def random_formula(rng, dtypes=DTYPES, longest=5):
    length = rng.integers(longest + 1)
    inputs = [pick(rng, dtypes) for _ in range(rng.integers(1, 4) if length else 1)]
    calls = []
    while len(calls) < length:
        count = len(inputs) + len(calls)
        x = Slot(count - 1)
        y, z = (
            pick(rng, SCALARS) if rng.random() < 0.3 else Slot(rng.integers(count))
            for _ in range(2)
        )
        options = [
            *[(pick(rng, UNARY), x)] * 2,
            *[(pick(rng, BINARY), x, y), (pick(rng, BINARY), y, x)] * 2,
            (np.where, x, y, z),
            (np.where, Slot(rng.integers(count)), y, x),
            (np.clip, x, y, pick(rng, [z, None])),
            (np.add, x, y, {"dtype": pick(rng, dtypes)}),
            (np.nan_to_num, x, {"nan": 7.0, "posinf": 9.0}),
            (np.power, x, 2),
            (astype, x, pick(rng, dtypes)),
        ]
        call = pick(rng, options)
        try:
            before, after = formula_of(inputs, *calls), formula_of(inputs, *calls, call)
        except (TypeError, OverflowError):
            continue
        source = before.dtype if calls else inputs[-1]
        # What a NaN becomes as an integer is the processor's choice.
        if not (source.kind in "fc" and after.dtype.kind in "iu"):
            calls.append(call)
    return formula_of(inputs, *calls)


def random_values(rng, shape, dtype):
    """Few distinct values, so that there are ties, and perhaps the extreme ones."""
    spread = pick(rng, [2, 4, 100])
    values = np.array(rng.integers(-spread, spread + 1, shape)).astype(dtype)
    if dtype.kind == "c":
        values += 1j * rng.integers(-2, 3, shape)
    if dtype.kind != "b" and rng.random() < 0.5:
        odd = [np.nan, np.inf, -np.inf, 0.25][: rng.integers(1, 5)]
        if dtype.kind in "iu":
            odd = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        for value in odd:
            values[rng.random(shape) < pick(rng, [0.002, 0.05, 0.6])] = value
    return values


def oddly_laid(rng, values):
    """The same values, often with other strides."""
    if rng.random() < 0.4:
        return values.copy()
    order = rng.permutation(values.ndim)
    steps = [pick(rng, [1, 1, 1, 1, -1, 2]) for _ in order]
    shape = [values.shape[n] * abs(step) for n, step in zip(order, steps, strict=True)]
    room = np.empty(shape, values.dtype)[(*(slice(None, None, x) for x in steps), ...)]
    laid = room.transpose(np.argsort(order))
    laid[...] = values
    return laid


def random_arrays(rng, formula, shape):
    arrays = []
    for dtype in formula.inputs:
        own = [n if rng.random() < 0.8 else 1 for n in shape]
        array = oddly_laid(rng, random_values(rng, own, dtype))
        arrays.append(np.broadcast_to(array, shape if rng.random() < 0.2 else own))
    return arrays


def random_shape(rng, lengths=(1, 2, 3, 5, 17, 70, 131), most=6000):
    while True:
        shape = tuple(
            pick(rng, lengths) for _ in range(pick(rng, [0, *[1, 2, 2, 3, 4] * 3]))
        )
        if prod(shape) <= most:
            return shape


def values_of(formula, arrays):
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    values = [np.array(x)[None] for x in arrays]
    with warnings.catch_warnings(action="ignore"):
        for call, _ in formula.operations:
            values.append(call(values))
    return np.array(np.broadcast_to(values[-1][0], shape))


def assert_same(got, want, scale=0.0):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want)
        return
    if want.dtype.kind == "c":  # Which part is NaN depends on the order of operations.
        got, want = (np.where(np.isfinite(x), x, np.nan) for x in (got, want))
    rtol = {2: 1e-2, 4: 2e-5}.get(want.real.itemsize, 1e-11)
    np.testing.assert_allclose(got, want, rtol, rtol * float(scale))


def executor(compiled=False, workspace=None):
    if compiled:  # Not through the back end, which would reset the cache's folder.
        return MixedInterpreter(workspace or Workspace())
    return backend_for().executor(workspace or Workspace())


def evaluate(formula, arrays, out, workspace, compiled=False):
    executor(compiled, workspace).evaluate(formula, arrays, out)


def fold(
    formula,
    arrays,
    axes,
    reducer,
    state,
    starts,
    sizes,
    workspace,
    compiled=False,
    fresh=False,
):
    given = formula, arrays, axes, reducer, state, starts, sizes, fresh
    executor(compiled, workspace).fold(*given)


def check_evaluate(rng, formula, shape, compiled=False):
    arrays = random_arrays(rng, formula, shape)
    want = np.broadcast_to(values_of(formula, arrays), shape)
    out = oddly_laid(rng, np.zeros(shape, formula.dtype))
    n = rng.integers(len(arrays))
    if arrays[n].itemsize == out.itemsize and rng.random() < 0.6:
        shared = out.view(arrays[n].dtype)
        shared[...] = arrays[n]
        arrays[n] = shared
    evaluate(formula, arrays, out, Workspace(), compiled)
    assert_same(out, want)


def reducer_named(name, skip_nan=False, ddof=0, k=0):
    """Make a reducer with those of the parameters that it takes."""
    kinds = Sum, Product, Min, Max, ArgMin, ArgMax, Variance, SumExp, TopK, ArgTopK
    kind = next(x for x in kinds if x.name == name)
    given = {"skip_nan": skip_nan, "ddof": ddof, "k": k}
    return kind(**{field.name: given[field.name] for field in fields(kind)})


def random_reducer(rng, names, shape):
    name = pick(rng, names)
    if name.endswith("topk") and shape:
        axis = int(rng.integers(len(shape)))
        k = min(shape[axis], pick(rng, [1, 2, 3, 40])) * pick(rng, [1, -1])
        return reducer_named(name, k=k), (axis,)
    name = name.replace("topk", "max")
    skip_nan = name in ("min", "max", "var") and rng.random() < 0.5
    ddof = pick(rng, [0, 1, 2.5]) if name == "var" else 0
    axes = tuple(n for n in range(len(shape)) if rng.random() < 0.55)
    return reducer_named(name, skip_nan, ddof), axes


def result_dtype(rng, reducer, dtype):
    if reducer.name.startswith("arg"):
        return np.dtype(np.intp)
    if reducer.name in ("sum", "prod") and rng.random() < 0.5:
        return dtype
    name = reducer.name.replace("topk", "max")
    return getattr(np, name)(np.ones(1, dtype)).dtype


def folded(rng, formula, arrays, axes, reducer, dtype, compiled=False, most=3):
    """In slices that come in any order, into two states that are then merged."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
    parts = reducer.parts(formula.dtype, np.dtype(dtype))
    states = [
        tuple(oddly_laid(rng, np.ones(kept + extra, part)) for part, extra in parts)
        for _ in range(2)
    ]
    reducer.reset(states[1])
    cuts = [
        pairwise(
            sorted({0, shape[n], *rng.integers(shape[n], size=rng.integers(most))})
        )
        for n in axes
    ]
    slices, workspace = list(product(*cuts)), Workspace()
    for count, n in enumerate(rng.permutation(len(slices))):
        spans = dict(zip(axes, slices[n], strict=True))
        cut = [
            x[
                (
                    *(
                        slice(*spans[a])
                        if a in spans and x.shape[a] > 1
                        else slice(None)
                        for a in range(x.ndim)
                    ),
                    ...,
                )
            ]
            for x in arrays
        ]
        state = states[rng.integers(2) if count else 0]
        starts, sizes = [int(x) for x, _ in slices[n]], [shape[a] for a in axes]
        place = state, starts, sizes, workspace
        fold(formula, cut, axes, reducer, *place, compiled, fresh=not count)
    reducer_states.merge(reducer, *states)
    out = oddly_laid(rng, np.zeros(kept + reducer.extra, dtype))
    executor().finish(reducer, states[0], out)
    return out


def check_fold(rng, formula, shape, names, compiled=False, most=3):
    arrays = random_arrays(rng, formula, shape)
    values = values_of(formula, arrays)
    reducer, axes = random_reducer(rng, names, values.shape)
    dtype = result_dtype(rng, reducer, formula.dtype)
    got = folded(rng, formula, arrays, axes, reducer, dtype, compiled, most)
    scale, wide = 0.0, dtype
    if reducer.name in ("sum", "prod", "var") and dtype.kind in "fc":
        # NumPy's own rounding and overflow are not the standard.
        values = values.astype(
            np.promote_types(values.dtype, "g")
            if values.dtype.kind in "fc"
            else values.dtype
        )
        wide = np.promote_types(dtype, "g")
        sizes = np.abs(
            values[np.isfinite(values)].astype(
                values.dtype if values.dtype.kind == "c" else "g"
            )
        )
        scale = sizes.max(initial=0) ** (2 if reducer.name == "var" else 1)
        tiny = sizes[sizes > 0].min(initial=1) < 1
        if scale > 1e30 or (
            reducer.name == "prod" and (tiny or np.log2(sizes + 1).sum() > 15)
        ):
            return  # The order of operations decides what overflows.
    node = build.reduce(build.load(values), axes, reducer, wide)
    assert_same(got, interpreter.evaluate(node).astype(dtype), scale)
