"""Hypothesis strategies for operands and plans, and the comparison with NumPy."""

import contextlib
import warnings
from dataclasses import dataclass

import dask.array as da
import numpy as np
from forcing import forced_plans
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import contractile as ct

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["float64", "float32", "float16", "complex64", "complex128", "bool", *INTEGERS]

# Mostly distinct primes, so that a swapped axis shows; sometimes 1, 4 or empty.
lengths = st.sampled_from([2, 3, 5, 7, 2, 3, 5, 4, 1, 1, 2, 3, 5, 0])


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def shapes(least=0, most=3):
    return st.lists(lengths, min_size=least, max_size=most).map(tuple)


@st.composite
def broadcasting_to(draw, shape, *, drop_axes=False):
    """The shape with some lengths set to 1 and, perhaps, its first axes left out."""
    start = draw(st.integers(0, len(shape))) if drop_axes else 0
    return tuple(draw(st.sampled_from([n, n, n, 1])) for n in shape[start:])


@st.composite
def spelled(draw, axes, rank):
    """The axes, some of them counted from the end."""
    return [axis - rank * draw(st.booleans()) for axis in axes]


@st.composite
def axis_subsets(draw, rank):
    order = draw(st.permutations(range(rank)))
    return order[: draw(st.integers(0, rank))]


@st.composite
def equations(draw):
    """Subscripts with diagonals, ellipses and broadcasting, and shapes that fit."""
    size = {label: draw(lengths) for label in "ijkAB"}
    batch = draw(shapes(most=2))
    terms, operand_shapes = [], []
    for _ in range(draw(st.sampled_from([2, 3, 1, 2, 4]))):
        labels = draw(st.lists(st.sampled_from(list(size)), max_size=3))
        own = dict(zip(size, draw(broadcasting_to(tuple(size.values()))), strict=True))
        shape = [own[label] for label in labels]
        if draw(st.integers(0, 3)) == 3:
            at = draw(st.integers(0, len(labels)))
            labels.insert(at, "...")
            shape[at:at] = draw(broadcasting_to(batch, drop_axes=True))
        terms.append("".join(labels))
        operand_shapes.append(tuple(shape))
    subscripts = draw(st.sampled_from([",", " , "])).join(terms)
    if draw(st.integers(0, 3)) < 3:
        used = [label for label in size if label in subscripts]
        output = [used[n] for n in draw(axis_subsets(len(used)))]
        if "..." in subscripts:
            output.insert(draw(st.integers(0, len(output))), "...")
        subscripts += "->" + "".join(output)
    return subscripts, operand_shapes


@st.composite
def chunkings(draw, shape):
    """Ragged chunks, at most three along an axis."""
    chunks = []
    for length in shape:
        cuts = (
            draw(st.sets(st.integers(1, length - 1), max_size=2)) if length > 1 else []
        )
        chunks.append(tuple(np.diff([0, *sorted(cuts), length]).tolist()))
    return tuple(chunks)


def random_values(rng, shape, dtype, *, wrapping):
    """Small whole numbers, whose sums are exact in any order, or integers that wrap."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    if wrapping:
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, True))
    values = rng.integers(0 if dtype.kind == "u" else -2, 3, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values, dtype)


@st.composite
def laid_out(draw, values):
    """Equal, read-only values in another memory order, byte order or stride."""
    layout = draw(st.sampled_from(["C", "F", "permuted", "strided", "swapped"]))
    if layout == "permuted":
        order = draw(st.permutations(range(values.ndim)))
        array = values.transpose(order).copy().transpose(np.argsort(order))
    elif layout == "strided":
        steps = [draw(st.sampled_from([2, -1, 1])) for _ in values.shape]
        room = [n * abs(step) for n, step in zip(values.shape, steps, strict=True)]
        index = (*(slice(None, None, step) for step in steps), ...)
        array = np.zeros(room, values.dtype)[index]
        array[...] = values
    elif layout == "swapped":
        array = values.astype(values.dtype.newbyteorder())
    else:
        array = values.copy(layout)
    array.flags.writeable = False
    return array


@st.composite
def held(draw, values):
    """The values as a NumPy array, or as a lazy, derived or persisted Dask array."""
    array = draw(laid_out(values))
    kind = draw(st.sampled_from(["numpy", "lazy", "derived", "persisted"]))
    if kind == "numpy":
        return array
    lazy = da.from_array(array, chunks=draw(chunkings(array.shape)), name=False)
    if kind == "lazy":
        return lazy
    derived = lazy.map_blocks(np.copy, dtype=lazy.dtype)
    return derived if kind == "derived" else derived.persist(scheduler="sync")


@dataclass
class Inputs:
    operands: list
    """What contractile is given."""
    arrays: list
    """The same values, cast to the dtype that the arithmetic is done in."""
    dtype: np.dtype


@st.composite
def inputs(draw, *operand_shapes, dtypes=DTYPES):
    common = st.just(draw(st.sampled_from(dtypes)))
    each = st.sampled_from(dtypes) if draw(st.integers(0, 2)) == 2 else common
    chosen = [draw(each) for _ in operand_shapes]
    dtype = np.result_type(*chosen)
    wrapping = dtype.kind in "iu" and draw(st.booleans())
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    values = [
        random_values(rng, shape, own, wrapping=wrapping)
        for shape, own in zip(operand_shapes, chosen, strict=True)
    ]
    work = "float32" if dtype == "float16" else dtype
    return Inputs(
        [draw(held(array)) for array in values],
        [array.astype(work) for array in values],
        dtype,
    )


def assert_same(actual, expected):
    """Shape, dtype and every value are equal."""
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_every_way(data, build, expected, dtype):
    """``build(memory=...)`` gives ``expected`` under a drawn plan, by both routes."""
    seed = data.draw(st.integers(0, 999) | st.none(), label="plan")
    memory = data.draw(st.sampled_from([None, "32MB"]), label="memory")
    expected = np.asarray(expected).astype(dtype)
    with contextlib.nullcontext() if seed is None else forced_plans(seed):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*wraps around", RuntimeWarning)
            result = build(memory=memory)
        assert isinstance(result, da.Array)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert_same(result.compute(), expected)
        computed = ct.compute(result, memory=memory)
    assert_same(computed, expected)
    assert computed.flags.c_contiguous


def every_operation(wrap=lambda array: array):
    """For each operation, a function that builds a result, and NumPy's answer."""
    rng = np.random.default_rng(0)

    def case(operation, reference, *operand_shapes, **keywords):
        arrays = [rng.integers(-3, 4, shape) * 1.0 for shape in operand_shapes]

        def build(**more):
            return operation(*map(wrap, arrays), **keywords, **more)

        return build, reference(*arrays)

    def formula(subscripts):
        return lambda *arrays: np.einsum(subscripts, *arrays)

    def chain(*operands, **keywords):
        return ct.einsum("ij,jk,kl->li", *operands, **keywords)

    def weight_gradient(*operands, **keywords):
        return ct.bilinear_backward(*operands, **keywords)[2]

    forms = {"expand1": [1, 3], "expand2": [0], "expand3": [1, 2], "sumdim": [2, 3]}
    return {
        "einsum": case(chain, formula("ij,jk,kl->li"), (7, 5), (5, 11), (11, 3)),
        "tensordot": case(ct.tensordot, np.tensordot, (7, 5, 3), (5, 3, 11)),
        "sumproduct_pair": case(
            ct.sumproduct_pair,
            formula("ijk,ijk->ik"),
            (7, 5, 1),
            (1, 5, 3),
            sum_dims=[1],
        ),
        "matmul": case(ct.matmul, np.matmul, (3, 7, 5), (5, 11)),
        "batch_matmul": case(
            ct.batch_matmul, np.matmul, (7, 3, 5), (7, 5, 2), unroll=2
        ),
        "batch_dot": case(
            ct.batch_dot,
            formula("bki,bkj->bij"),
            (7, 5, 3),
            (7, 5, 2),
            transpose_x=True,
        ),
        "linear": case(ct.linear, lambda x, w, b: x @ w.T + b, (7, 5), (3, 5), (3,)),
        "trilinear": case(
            ct.trilinear, formula("bi,oij,bj->bo"), (7, 5), (3, 5, 2), (7, 2), **forms
        ),
        "bilinear": case(
            ct.bilinear,
            lambda x, y, w, b: np.einsum("bi,bj,oij->bo", x, y, w) + b,
            *[(7, 5), (7, 2), (3, 5, 2), (3,)],
        ),
        "bilinear_backward": case(
            weight_gradient,
            lambda g, x, y, w: np.einsum("bo,bi,bj->oij", g, x, y),
            *[(7, 3), (7, 5), (7, 2), (3, 5, 2)],
        ),
        "cross": case(ct.cross, np.cross, (7, 1, 3), (5, 3)),
    }


OPERATIONS = list(every_operation())
