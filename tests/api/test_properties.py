"""Every operation equals NumPy, whatever the operands' form and whatever the plan."""

import string
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from forcing import forced_plans
from hypothesis import given
from hypothesis import strategies as st
from strategies import (
    DTYPES,
    OPERATIONS,
    assert_every_way,
    assert_same,
    axis_subsets,
    broadcasting_to,
    chunkings,
    equations,
    every_operation,
    held,
    inputs,
    lengths,
    seeded,
    shapes,
    spelled,
)

import contractile as ct
from contractile import api

flags = st.booleans()


def conjugated(array, flag=True):
    return array.conj() if flag and array.dtype.kind == "c" else array


def transposed(array, flag):
    return array.mT if flag else array


def matrix_shape(rows, columns, transpose):
    return (columns, rows) if transpose else (rows, columns)


@seeded(250)
@given(st.data(), equations(), st.sampled_from(["auto", False, True, "greedy"]))
def test_einsum(data, equation, optimize):
    subscripts, operand_shapes = equation
    given = data.draw(inputs(*operand_shapes))
    build = partial(ct.einsum, subscripts, *given.operands, optimize=optimize)
    assert_every_way(data, build, np.einsum(subscripts, *given.arrays), given.dtype)


@seeded(40)
@given(st.data(), equations())
def test_einsum_of_fractions_differs_by_rounding_only(data, equation):
    subscripts, operand_shapes = equation
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.uniform(0.5, 1.5, shape)) for shape in operand_shapes]
    with forced_plans(data.draw(st.integers(0, 999))):
        result = ct.einsum(subscripts, *(data.draw(held(array)) for array in arrays))
        computed = ct.compute(result)
    np.testing.assert_allclose(computed, np.einsum(subscripts, *arrays), rtol=1e-12)


@seeded(40)
@given(st.data(), equations(), st.sampled_from(DTYPES))
def test_dtype_casts_every_operand_first(data, equation, dtype):
    subscripts, operand_shapes = equation
    rng = np.random.default_rng(0)
    arrays = [np.asarray(rng.integers(0, 6, shape) / 2) for shape in operand_shapes]
    work = "float32" if dtype == "float16" else dtype
    expected = np.einsum(subscripts, *(array.astype(work) for array in arrays))
    operands = [data.draw(held(array)) for array in arrays]
    build = partial(ct.einsum, subscripts, *operands, dtype=dtype, casting="unsafe")
    assert_every_way(data, build, expected, dtype)


@seeded(30)
@given(st.data(), equations())
def test_the_result_has_the_chunks_asked_for(data, equation):
    subscripts, operand_shapes = equation
    given = data.draw(inputs(*operand_shapes, dtypes=["float64"]))
    expected = np.einsum(subscripts, *given.arrays)
    chunks = data.draw(chunkings(expected.shape))
    build = partial(ct.einsum, subscripts, *given.operands, chunks=chunks)
    assert build().chunks == chunks
    assert_every_way(data, build, expected, given.dtype)


@seeded(60)
@given(st.data(), shapes(most=2), shapes(most=2), shapes(most=2))
def test_tensordot(data, left, summed, right):
    sides, axes = [], []
    for kept in (left, right):
        shape = data.draw(broadcasting_to(summed)) + kept
        order = data.draw(st.permutations(range(len(shape))))
        sides.append(tuple(shape[axis] for axis in order))
        places = [order.index(axis) for axis in range(len(summed))]
        axes.append(data.draw(spelled(places, len(shape))))
    given = data.draw(inputs(*sides))
    full = [list(side) for side in sides]
    for p, q in zip(*axes, strict=True):
        full[0][p] = full[1][q] = np.broadcast_shapes(full[0][p], full[1][q])[0]
    expected = np.tensordot(*map(np.broadcast_to, given.arrays, full), axes)
    build = partial(ct.tensordot, *given.operands, axes)
    assert_every_way(data, build, expected, given.dtype)


@pytest.mark.parametrize("axes", [0, 1, 2, np.int64(1), (0, 1), ((), ()), [[0], -1]])
def test_tensordot_takes_axes_in_each_of_numpys_forms(axes):
    a, b = np.arange(9).reshape(3, 3), np.arange(9, 18).reshape(3, 3)
    result = ct.tensordot(a, b, axes, broadcast=False)
    assert_same(result.compute(), np.tensordot(a, b, axes))


@seeded(60)
@given(st.data(), shapes(most=4), flags)
def test_sumproduct_pair(data, shape, keepdim):
    given = data.draw(inputs(*(data.draw(broadcasting_to(shape)) for _ in range(2))))
    axes = data.draw(spelled(data.draw(axis_subsets(len(shape))), len(shape)))
    product = np.multiply(*given.arrays)
    expected = product.sum(tuple(axes), dtype=product.dtype, keepdims=keepdim)
    build = partial(ct.sumproduct_pair, *given.operands, axes, keepdim)
    assert_every_way(data, build, expected, given.dtype)


@seeded(80)
@given(st.data(), shapes(most=2), lengths, lengths, lengths)
def test_matmul(data, batch, i, k, j):
    batches = broadcasting_to(batch, drop_axes=True)
    left = data.draw(st.sampled_from([(*data.draw(batches), i, k), (k,)]))
    right = data.draw(st.sampled_from([(*data.draw(batches), k, j), (k,)]))
    given = data.draw(inputs(left, right))
    build = partial(ct.matmul, *given.operands)
    assert_every_way(data, build, np.matmul(*given.arrays), given.dtype)


@seeded(60)
@given(st.data(), shapes(most=2), shapes(3, 3), flags, flags)
def test_batch_matmul(data, batch, sides, adj_x, adj_y):
    i, k, j = sides
    batches = broadcasting_to(batch, drop_axes=True)
    left = data.draw(batches) + matrix_shape(i, k, adj_x)
    right = data.draw(batches) + matrix_shape(k, j, adj_y)
    given = data.draw(inputs(left, right))
    x, y = (
        conjugated(transposed(array, flag), flag)
        for array, flag in zip(given.arrays, (adj_x, adj_y), strict=True)
    )
    unroll = data.draw(st.sampled_from([None, 1, 2, 4, 100]))
    build = partial(
        ct.batch_matmul, *given.operands, adj_x=adj_x, adj_y=adj_y, unroll=unroll
    )
    assert_every_way(data, build, x @ y, given.dtype)


@seeded(60)
@given(st.data(), shapes(most=2), shapes(3, 3), st.tuples(flags, flags, flags, flags))
def test_batch_dot(data, batch, sides, chosen):
    i, k, j = sides
    names = ["transpose_x", "transpose_y", "conjugate_x", "conjugate_y"]
    left, right = matrix_shape(i, k, chosen[0]), matrix_shape(k, j, chosen[1])
    dtypes = ["complex64", "complex128", *DTYPES]
    given = data.draw(inputs(batch + left, batch + right, dtypes=dtypes))
    x, y = (
        conjugated(transposed(array, chosen[n]), chosen[n + 2])
        for n, array in enumerate(given.arrays)
    )
    keywords = dict(zip(names, chosen, strict=True))
    build = partial(ct.batch_dot, *given.operands, **keywords)
    assert_every_way(data, build, x @ y, given.dtype)


@seeded(70)
@given(st.data(), shapes(most=2), lengths, shapes(most=1), flags)
def test_linear(data, batch, features, outputs, has_bias):
    operand_shapes = [(*batch, features), (*outputs, features)]
    if has_bias:
        bias = broadcasting_to(batch + outputs, drop_axes=True)
        operand_shapes.append(data.draw(bias))
    given = data.draw(inputs(*operand_shapes))
    x, weight, *bias = given.arrays
    expected = np.add(x @ weight.T, *bias) if has_bias else x @ weight.T
    assert_every_way(data, partial(ct.linear, *given.operands), expected, given.dtype)


@seeded(40)
@given(st.data(), shapes(most=4))
def test_trilinear_with_every_unroll_axis(data, shape):
    rank = len(shape)
    expands = [data.draw(axis_subsets(rank)) for _ in range(3)]
    kept = [
        tuple(n for axis, n in enumerate(shape) if axis not in axes) for axes in expands
    ]
    given = data.draw(inputs(*(data.draw(broadcasting_to(own)) for own in kept)))
    summed = data.draw(axis_subsets(rank))
    x, y, z = map(np.expand_dims, given.arrays, expands)
    expected = np.sum(np.multiply(np.multiply(x, y), z), tuple(summed), x.dtype)
    axes = [data.draw(spelled(own, rank)) for own in (*expands, summed)]
    for unroll_dim in (None, *range(rank)):
        build = partial(ct.trilinear, *given.operands, *axes, unroll_dim)
        assert_every_way(data, build, expected, given.dtype)


@seeded(60)
@given(st.data(), shapes(most=2), shapes(3, 3), flags)
def test_bilinear(data, batch, weight, has_bias):
    o, i, j = weight
    given = data.draw(inputs((*batch, i), (*batch, j), weight, *[(o,)] * has_bias))
    expected = np.einsum("...i,...j,oij->...o", *given.arrays[:3])
    if has_bias:
        expected = expected + given.arrays[3]
    assert_every_way(data, partial(ct.bilinear, *given.operands), expected, given.dtype)


@seeded(25)
@given(st.data(), shapes(most=2), shapes(3, 3))
def test_bilinear_backward(data, batch, weight):
    o, i, j = weight
    dtypes = ["complex64", "complex128", *DTYPES]
    operand_shapes = (*batch, o), (*batch, i), (*batch, j), weight
    given = data.draw(inputs(*operand_shapes, dtypes=dtypes))
    grad, (x, y, w) = given.arrays[0], map(conjugated, given.arrays[1:])
    b = "bc"[: len(batch)]
    expected = [
        np.einsum("...o,oij,...j->...i", grad, w, y),
        np.einsum("...o,oij,...i->...j", grad, w, x),
        np.einsum(f"{b}o,{b}i,{b}j->oij", grad, x, y),
        np.einsum(f"{b}o->o", grad),
    ]

    def build(position, memory):
        return ct.bilinear_backward(*given.operands, memory=memory)[position]

    for position, gradient in enumerate(expected):
        assert_every_way(data, partial(build, position), gradient, given.dtype)


def test_complex_gradients_point_uphill():
    """PyTorch's convention: a step d changes a real loss by Re(vdot(gradient, d))."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.normal(size=shape) + 1j * rng.normal(size=shape)

    grad, point = draw(7, 3), [draw(7, 5), draw(7, 2), draw(3, 5, 2), draw(3)]

    def loss(arguments):
        return np.vdot(grad, ct.bilinear(*arguments).compute()).real

    gradients = ct.compute(*ct.bilinear_backward(grad, *point[:3]))
    for position, gradient in enumerate(gradients):
        step, moved = draw(*gradient.shape), list(point)
        moved[position] = point[position] + step
        assert loss(moved) - loss(point) == pytest.approx(np.vdot(gradient, step).real)


@seeded(80)
@given(st.data(), shapes(most=3))
def test_cross(data, batch):
    others = [data.draw(broadcasting_to(batch, drop_axes=True)) for _ in range(2)]
    rank = min(map(len, others)) + 1
    axis = data.draw(st.integers(-rank, rank - 1))
    sides = [np.moveaxis(np.empty((*shape, 3)), -1, axis).shape for shape in others]
    given = data.draw(inputs(*sides, dtypes=[d for d in DTYPES if d != "bool"]))
    build = partial(ct.cross, *given.operands, axis)
    assert_every_way(data, build, np.cross(*given.arrays, axis=axis), given.dtype)


@seeded(30)
@given(st.data(), shapes(4, 4))
def test_a_result_as_an_operand_keeps_its_own_dtype(data, sides):
    i, j, k, m = sides
    inner = data.draw(inputs((i, j), (j, k), dtypes=["bool", "int8", "float16"]))
    outer = data.draw(inputs((k, m), dtypes=["float64"]))
    first = np.matmul(*inner.arrays).astype(inner.dtype)

    def build(memory):
        return ct.matmul(ct.matmul(*inner.operands), *outer.operands, memory=memory)

    assert_every_way(data, build, first @ outer.arrays[0], "float64")


def test_the_table_of_operations_is_complete():
    # These two are no contractions, and have tests of their own.
    others = ["apply_gufunc", "grad", "group_reduce", "value_and_grad"]
    assert sorted([*OPERATIONS, *others]) == api.__all__


@pytest.mark.parametrize("name", OPERATIONS)
def test_building_a_result_computes_nothing(name):
    reads = []

    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    def watch(block):
        reads.append(block.shape)
        return block

    def wrap(array):
        lazy = da.from_array(array, chunks=3)
        return lazy.map_blocks(watch, meta=np.empty((0,) * array.ndim))

    build, expected = every_operation(wrap)[name]
    with dask.config.set(scheduler=refuse):
        result = build()
    assert reads == []
    assert_same(result.compute(), expected)
    assert reads


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation_takes_dtype(name):
    build, expected = every_operation()[name]
    rule = {"casting": "same_kind"} if name == "einsum" else {}
    assert_same(build(dtype="float32", **rule).compute(), expected.astype("float32"))


@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - {"bilinear_backward"}))
def test_every_operation_takes_chunks(name):
    build, expected = every_operation()[name]
    result = build(chunks=2)
    assert result.chunks == da.empty(expected.shape, chunks=2).chunks
    assert_same(result.compute(), expected)


def test_a_live_view_is_read_when_the_result_is_computed():
    a = np.zeros((2, 2))
    result = ct.matmul(ct.asarray(a), np.eye(2))
    a += 5
    assert_same(result.compute(), np.full((2, 2), 5.0))


def test_python_scalars_and_lists_count_as_asarray_makes_them():
    half = np.ones(2, "float16")
    assert_same(ct.einsum(",i->i", 2.0, half).compute(), np.full(2, 2.0))
    assert_same(ct.matmul([1, 2], [True, True]).compute(), np.int64(3))


def test_more_labels_than_numpy_has():
    labels = string.ascii_letters + "αβγδεζηθλμ"
    terms = [labels[n : n + 2] for n in range(len(labels) - 1)]
    shear = np.array([[1, 1], [0, 1]])
    result = ct.einsum(f"{','.join(terms)}->aμ", *[shear] * len(terms))
    assert_same(result.compute(), np.array([[1, len(terms)], [0, 1]]))


def test_the_interleaved_form():
    a, b = np.arange(30).reshape(2, 3, 5), np.arange(35).reshape(5, 7)
    for rest in ([], [[2, ..., 30]]):
        arguments = [a, [..., 30, 4], b, [4, 2], *rest]
        assert_same(ct.einsum(*arguments).compute(), np.einsum(*arguments))


def test_an_ellipsis_left_out_of_the_output_is_summed():
    a = np.arange(30).reshape(2, 3, 5)
    assert_same(ct.einsum("...i->i", a).compute(), a.sum((0, 1)))


@pytest.mark.parametrize(("batch", "width"), [(0, 2), (3, 0)])
def test_an_empty_layer_with_a_lazy_bias(batch, width):
    x, bias = np.ones((batch, width)), da.arange(4.0, chunks=2).map_blocks(np.copy)
    expected = np.zeros((batch, 4)) + np.arange(4.0)
    assert_same(ct.compute(ct.linear(x, np.ones((4, width)), bias)), expected)
    weight = np.ones((4, width, width))
    assert_same(ct.compute(ct.bilinear(x, x, weight, bias)), expected)


def test_an_empty_sum_is_zero_even_against_nan():
    result = ct.einsum("i,j->j", np.ones(0), np.array([np.nan, np.inf]))
    assert_same(result.compute(), np.zeros(2))
