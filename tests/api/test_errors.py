"""Bad arguments are refused at the call, in words that say what to change."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from numpy import ones
from numpy.exceptions import AxisError
from strategies import OPERATIONS, assert_same, every_operation

import contractile as ct


def message(kind, operation, *args, **keywords):
    with pytest.raises(kind) as caught:
        operation(*args, **keywords)
    text = str(caught.value)
    assert text.startswith(operation.__name__), text
    return text


def test_a_whole_message():
    assert message(ValueError, ct.einsum, "ik,kj->ij", ones((2, 3)), ones((5, 4))) == (
        "einsum 'ik,kj->ij': label 'k' has length 3 in operand 0, shape (2, 3), "
        "but 5 in operand 1, shape (5, 4)"
    )


@pytest.mark.parametrize(
    ("subscripts", "shapes", "words"),
    [
        ("i", [], "at least one operand"),
        ("i,j", [2], "describe 2 operands, but the call has 1"),
        ("i", [2, 2], "describe 1 operand, but the call has 2"),
        ("i", [(2, 3)], "shape (2, 3), has rank 2, but its term has 1 label;"),
        ("...ij", [2], "shape (2,), has rank 1, but its term has 2 labels"),
        ("i->j", [2], "output label 'j' is in no operand"),
        ("i->ii", [2], "'i' occurs 2 times in the output"),
        ("...->......", [2], "'...' occurs 2 times in the output"),
        ("...i...", [2], "operand 0 has more than one ellipsis"),
        ("..i", [2], "a '.' must be part of an ellipsis"),
        ("i-i", [2], "a '-' must be part of the arrow"),
        ("i->i->i", [2], "'->' may occur only once"),
        ("i,j->i,j", [2, 2], "the output is one term"),
        ("i1", [(2, 2)], "'1' is not a label"),
        ("ii", [(1, 3)], "shape (1, 3), but its axes have lengths 1 and 3"),
        ("i,i", [0, 2], "length 0 in operand 0, shape (0,), but 2 in operand 1"),
        ("i,i,i", [1, 2, 3], "length 2 in operand 1, shape (2,), but 3 in operand 2"),
        (
            "...,...",
            [2, 3],
            "under '...': axis 0 of operand 0, shape (2,), has length 2",
        ),
    ],
)
def test_bad_subscripts(subscripts, shapes, words):
    assert words in message(ValueError, ct.einsum, subscripts, *map(ones, shapes))


@pytest.mark.parametrize(
    ("kind", "rest", "words"),
    [
        (TypeError, ["i"], "labels of operand 0 must be a list"),
        (TypeError, [[0.5]], "not [0.5]"),
        (ValueError, [[-1]], "non-negative integers"),
        (TypeError, [[0], 0], "labels of the output must be a list"),
        (ValueError, [[0], [7]], "output label '7' is in no operand"),
        (ValueError, [[0], ones(3), [0]], "label '0' has length 2 in operand 0"),
    ],
)
def test_bad_sublists(kind, rest, words):
    assert words in message(kind, ct.einsum, ones(2), *rest)


NO_EXPANDS = {"expand1": [], "expand2": [], "expand3": [], "sumdim": []}
BAD_SHAPES = {
    ct.tensordot: [
        (
            [(2, 3), (5, 7)],
            {"axes": 1},
            "length 3 but axis 0 of operand 1, shape (5, 7)",
        ),
        ([1, 5], {"axes": 1, "broadcast": False}, "length 5; broadcast=True would"),
        ([2, 2], {"axes": -1}, "cannot be negative"),
        ([2, 2], {"axes": [[0], [0], [0]]}, "has 3 entries"),
        ([(2, 2), 2], {"axes": ([0, 1], [0])}, "2 for operand 0 and 1 for operand 1"),
        (
            [(2, 2), (2, 2)],
            {"axes": ([0, -2], [0, 1])},
            "axis 0 is repeated in [0, -2]",
        ),
    ],
    ct.sumproduct_pair: [
        (
            [(2, 3), 3],
            {"sum_dims": [0]},
            "has rank 2 but right, shape (3,), has rank 1",
        ),
        ([2, 3], {"sum_dims": [0]}, "axis 0 of left, shape (2,), has length 2 but"),
        ([2, 2], {"sum_dims": [0, -1]}, "sum_dims: axis 0 is repeated"),
    ],
    ct.matmul: [
        ([(), 2], {}, "operand 0, shape (), has rank 0, but needs at least 1"),
        ([(2, 3), 1], {}, "inner lengths differ: axis 1 of operand 0, shape (2, 3)"),
        ([(2, 1, 1), (3, 1, 1)], {}, "cannot broadcast: axis 0 of operand 0"),
    ],
    ct.batch_matmul: [
        ([(2, 2), 2], {}, "operand 1, shape (2,), has rank 1, but needs at least 2"),
        ([(2, 3), (3, 5)], {"adj_y": True}, "axis 1 of operand 1, shape (3, 5)"),
        ([(2, 2), (2, 2)], {"unroll": 0}, "unroll must be at least 1, or None, not 0"),
    ],
    ct.batch_dot: [
        ([2, 2], {}, "has rank 1, but needs at least 2"),
        ([(5, 2, 2), (2, 2)], {}, "the ranks differ"),
        ([(5, 2, 2), (1, 2, 2)], {}, "has length 1; batch_matmul broadcasts"),
        ([(2, 3), (3, 5)], {"transpose_x": True}, "inner lengths differ: axis 0 of"),
    ],
    ct.linear: [
        ([(), 2], {}, "input, shape (), has rank 0"),
        ([2, (2, 2, 2)], {}, "weight, shape (2, 2, 2), has rank 3"),
        ([(2, 3), (5, 1)], {}, "has length 3 but axis 1 of weight, shape (5, 1)"),
        (
            [(2, 3), (5, 3), 3],
            {},
            "(3,), does not broadcast to the result, shape (2, 5)",
        ),
        ([(1, 3), (5, 3), (2, 5)], {}, "bias, shape (2, 5), does not broadcast"),
        ([3, (5, 3), (1, 5)], {}, "bias, shape (1, 5), does not broadcast"),
    ],
    ct.trilinear: [
        ([2, 2, 2], NO_EXPANDS | {"expand3": [0]}, "with expand3=[0] has rank 2"),
        ([2, 2, 3], NO_EXPANDS, "has length 2 but axis 0 of i3, shape (3,)"),
        ([2, 2, 2], NO_EXPANDS | {"sumdim": [0, 0]}, "sumdim: axis 0 is repeated"),
        ([(), (1, 1), (1, 1)], NO_EXPANDS | {"expand1": [1, -1]}, "expand1: axis 1 is"),
    ],
    ct.bilinear: [
        ([(), (), (3, 5, 2)], {}, "input1, shape (), has rank 0"),
        ([(7, 5), 2, (3, 5, 2)], {}, "the ranks differ: input1, shape (7, 5)"),
        ([(7, 5), (1, 2), (3, 5, 2)], {}, "leading lengths differ: axis 0 of input1"),
        ([5, 2, (5, 2)], {}, "weight, shape (5, 2), has rank 2, but must have rank 3"),
        ([1, 2, (3, 5, 2)], {}, "first feature lengths differ: axis 0 of input1"),
        ([5, 1, (3, 5, 2)], {}, "second feature lengths differ: axis 0 of input2"),
        ([5, 2, (3, 5, 2), 1], {}, "bias must have shape (3,)"),
    ],
    ct.bilinear_backward: [
        ([(1, 3), (7, 5), (7, 2), (3, 5, 2)], {}, "(7, 3), but has shape (1, 3)"),
        ([3, 5, 7, (3, 5, 2)], {}, "second feature lengths differ"),
    ],
    ct.cross: [
        ([(), 3], {}, "operand 0, shape (), has rank 0"),
        ([2, 2], {}, "has length 2, but the vectors must have 3 components; give"),
        ([3, (3, 1)], {}, "axis 1 of operand 1, shape (3, 1), has length 1"),
        ([(2, 3), (5, 3)], {}, "has length 2 but axis 0 of operand 1, shape (5, 3)"),
    ],
}


@pytest.mark.parametrize(
    ("operation", "shapes", "keywords", "words"),
    [(operation, *row) for operation, rows in BAD_SHAPES.items() for row in rows],
)
def test_bad_shapes(operation, shapes, keywords, words):
    assert words in message(ValueError, operation, *map(ones, shapes), **keywords)


@pytest.mark.parametrize(
    ("operation", "rest", "words"),
    [
        (ct.tensordot, [([0], [1])], "operand 1, shape (3,): axis 1 is out of bounds"),
        (ct.tensordot, [2], "operand 0, shape (3,): axis -2 is out of bounds"),
        (ct.sumproduct_pair, [[-2]], "sum_dims: axis -2 is out of bounds"),
        (ct.cross, [1], "operand 0, shape (3,): axis 1 is out of bounds"),
        (ct.trilinear, [ones(3), [0], [2], [0], []], "expand2: axis 2 is out of"),
        (ct.trilinear, [ones(3), [], [], [], [1]], "sumdim: axis 1 is out of bounds"),
        (ct.trilinear, [ones(3), [], [], [], [], 1], "must be in [0, 1), not 1"),
        (ct.trilinear, [ones(3), [], [], [], [], -1], "must be in [0, 1), not -1"),
    ],
)
def test_axes_out_of_range(operation, rest, words):
    assert words in message(AxisError, operation, ones(3), ones(3), *rest)


@pytest.mark.parametrize(
    ("operation", "keywords", "words"),
    [
        (ct.tensordot, {"axes": 1.0}, "must be an integer, not 1.0"),
        (ct.tensordot, {"axes": (["i"], [0])}, "sequence of integers, not ['i']"),
        (ct.sumproduct_pair, {"sum_dims": None}, "sequence of integers, not None"),
        (ct.batch_matmul, {"unroll": True}, "unroll must be an integer, not True"),
        (ct.cross, {"axis": None}, "axis must be an integer, not None"),
        (ct.matmul, {"dtype": "float65"}, "dtype='float65' is not a NumPy dtype"),
        (ct.matmul, {"dtype": object}, "only booleans, integers, floats and complex"),
    ],
)
def test_arguments_of_the_wrong_type(operation, keywords, words):
    assert words in message(TypeError, operation, np.eye(3), np.eye(3), **keywords)


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (np.ma.masked_array([1, 2], [0, 1]), "masked"),
        (da.ma.masked_array(da.ones(2), [0, 1]), "masked"),
        (np.array([1, None]), "object"),
        (xr.DataArray([1, 2]), "contractile.xarray"),
        (xr.DataArray(np.broadcast_to(1.0, 10**7)), "contractile.xarray"),
        (np.array(["a", "b"]), "<U1"),
        (np.array([1, 2], "timedelta64[s]"), "timedelta64[s]"),
    ],
)
def test_unsupported_operands_are_refused_by_name(operand, words):
    text = message(TypeError, ct.matmul, ones(2), operand)
    assert "operand 1" in text
    assert words in text


def test_two_sparse_operands_give_their_product():
    sparse = scipy.sparse.csr_array([[1.0, 2.0], [0.0, 3.0]])
    assert ct.compute(ct.matmul(sparse, sparse)).tolist() == [[1, 8], [0, 9]]


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_bad_budget_is_refused_at_the_call(name):
    build, _ = every_operation()[name]
    with pytest.raises(ValueError, match="memory.*plenty"):
        build(memory="plenty")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"casting": "loose"}, "casting must be one of 'no', 'equiv'"),
        ({"optimize": "fastest"}, "fastest"),
        ({"optimize": [(0, 5)]}, "path"),
        ({"chunks": (1, 1, 1)}, "chunks"),
    ],
)
def test_bad_einsum_keywords(keywords, words):
    operands = ones((2, 2)), ones((2, 2))
    assert words in message(ValueError, ct.einsum, "ik,kj", *operands, **keywords)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [("complex128", "float64"), ("float64", "int64"), ("int64", "uint64")],
)
def test_dtype_never_drops_imaginary_parts_fractions_or_signs(source, dtype):
    text = message(TypeError, ct.matmul, ones(2, bool), ones(2, source), dtype=dtype)
    assert f"cannot cast operand 1 from {source} to {dtype}" in text
    assert "astype" in text


def test_casting_no_refuses_promotion():
    text = message(TypeError, ct.einsum, "i,i", ones(2, "f4"), ones(2), casting="no")
    assert "operand 0 from float32 to float64 under the rule 'no'" in text


def test_cross_refuses_booleans_unless_they_are_promoted():
    x, y = np.eye(3, dtype=bool)[:2]
    assert "booleans" in message(TypeError, ct.cross, x, y)
    assert_same(ct.cross(x, y, dtype="int8").compute(), np.array([0, 0, 1], "int8"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - {"cross"}))
def test_a_sum_in_small_integers_warns_once(name, dtype):
    build, _ = every_operation(lambda array: abs(array).astype(dtype))[name]
    with pytest.warns(RuntimeWarning, match=f"^{name}: .* {dtype}.*dtype=") as caught:
        build()
    assert len(caught) == 1


def test_the_warning_points_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="wraps around above 127") as caught:
        ct.matmul(ones(2, "int8"), ones(2, "int8"))
    assert caught[0].filename == __file__


def test_no_warning_without_a_sum_or_with_dtype():
    x = ones(2, "int8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ct.einsum("i,i->i", x, x)
        ct.matmul(x, x, dtype="int8")
        ct.matmul(x, ones(2, "int32"))
        ct.matmul(ones(2, bool), ones(2, bool))
    assert caught == []
