"""What plans say, and the tasks and kernel calls that follow from them."""

import json
from dataclasses import FrozenInstanceError
from math import sqrt
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from browser import needs_browser, probed
from dask.core import flatten
from dask.optimization import cull
from forcing import pipeline_behind, stages_of
from sampling import slow
from strategies import assert_same

import contractile as ct
from contractile.kernels import SliceLoop
from contractile.kernels.numpy import matmul


@pytest.fixture(autouse=True)
def four_threads():
    with dask.config.set(num_workers=4):
        yield


def values(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape) * 1.0


def live(*shape):
    """An operand that has no checksum for all tasks to wait for."""
    return ct.asarray(values(*shape))


def trilinear(n, **keywords):
    operands = values(n, 32), values(24, 32, 30), values(n, 30)
    result = ct.trilinear(
        *map(ct.asarray, operands), [1, 3], [0], [1, 2], [2, 3], **keywords
    )
    return result, np.einsum("bi,oij,bj->bo", *operands, optimize=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ct.batch_matmul(live(400, 64, 60), live(400, 60, 64)),
        lambda: trilinear(20_000, unroll_dim=0)[0],
        lambda: ct.cross(live(10**6, 3), live(10**6, 3)),
    ],
    ids=["batch_matmul", "trilinear", "cross"],
)
def test_the_batch_axis_is_mapped_over_independent_tasks(build):
    result = build()
    assert result.numblocks[0] >= 4
    assert set(result.numblocks[1:]) == {1}
    graph, shared = dict(result.dask), ("operand-", "verify-")
    needs = [
        {key for key in cull(graph, [block])[0] if not str(key).startswith(shared)}
        for block in flatten(result.__dask_keys__())
    ]
    assert len(set().union(*needs)) == sum(map(len, needs))


def products_made(result, expected):
    """The shapes of the stacks of matrices in each call to BLAS."""
    with mock.patch.object(matmul, "multiply", side_effect=matmul.multiply) as multiply:
        assert_same(ct.compute(result), expected)
    return [tuple(x.shape for x in call.args[:3]) for call in multiply.call_args_list]


@pytest.mark.parametrize(("unroll", "count"), [(None, 1), (1, 12), (4, 3), (8, 2)])
def test_unroll_limits_the_matrices_in_a_kernel_call(unroll, count, in_tasks):
    x, y = values(3, 4, 20, 30), values(3, 4, 30, 20)
    shapes = products_made(ct.batch_matmul(x, y, unroll=unroll), x @ y)
    assert len(shapes) == count
    assert max(np.prod(shape[:-2]) for *_, shape in shapes) <= (unroll or 12)


@pytest.mark.parametrize(
    ("unroll_dim", "lengths"),
    [
        (None, [[16, 24, 30, 32]]),
        (0, [[8, 24, 30, 32]] * 2),
        (1, [[12, 16, 30, 32]] * 2),
        (2, [[16, 16, 24, 30]] * 2),
        (3, [[15, 16, 24, 32]] * 2),
    ],
)
def test_unroll_dim_is_the_axis_that_the_kernel_calls_cut(
    unroll_dim, lengths, in_tasks
):
    result, expected = trilinear(16, unroll_dim=unroll_dim)
    seen, run = [], SliceLoop._step

    def noted(self, slot, state, add):
        seen.append((slot, sorted(b - a for a, b in self._here.values() if b > 1)))
        run(self, slot, state, add)

    with mock.patch.object(SliceLoop, "_step", noted):
        assert len(products_made(result, expected)) >= len(lengths)
    steps = [[sides for slot, sides in seen if slot == n] for n, _ in seen]
    assert max(steps, key=len) == lengths


def test_a_large_intermediate_is_fused_away():
    x, w = np.broadcast_to(1.0, (10**5, 128)), np.ones((128, 128, 128))
    plan = ct.explain(ct.bilinear(x, x + 1, w))
    assert len(plan._as_dict()["stages"]) == 1
    assert plan.peak_memory < 10**5 * 128 * 128 * 8 / 50


def test_tasks_follow_the_work_and_not_the_chunks():
    x = da.from_array(np.ones((1000, 1000)), chunks=10)
    assert ct.explain(ct.matmul(x, x)).tasks <= 16


def test_a_gram_matrix_computes_only_its_upper_tiles():
    x = values(1500, 50)
    result = ct.einsum("ik,jk->ij", x, x)
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        assert_same(ct.compute(result), x @ x.T)
    boxes = [call.args[2] for call in run.call_args_list]
    assert all(box["i"] <= box["j"] for box in boxes)
    assert any(box["i"] < box["j"] for box in boxes)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        da.from_array,
        lambda x: da.from_array(x) * 1,
        lambda x: da.from_array(x).map_blocks(np.copy),
    ],
    ids=["numpy", "persisted", "narrow", "computed"],
)
def test_a_transpose_is_the_same_operand(form, in_tasks):
    a = values(4, 5, 6)
    x = form(a)
    result = ct.einsum("kin,njk->ij", x.transpose(2, 1, 0), x)
    assert "symmetric" in str(ct.explain(result))
    assert_same(ct.compute(result), np.einsum("nik,njk->ij", a, a))
    turned = ct.einsum("kni,nik->ki", x.transpose(2, 0, 1), x)
    assert_same(ct.compute(turned), (a * a).sum(0).T)


def test_a_product_of_a_million_squared_on_a_thousand_workers():
    n, memory = 10**6, 64 * 10**9
    job = "ik,kj->ij", (n, n), (n, n)
    plan = pipeline_behind(ct.plan, *job, workers=1000, threads=16, memory=memory)
    (stage,) = plan.stages
    tiles = np.prod([stage.parts(label) for label in "ijk"])
    assert tiles <= plan.tasks
    assert tiles * stage.threads >= 16_000
    assert plan.tasks < 10**6
    assert plan.peak_memory <= memory
    assert plan.bytes_moved <= 2 * 8 * 2 * n**3 / sqrt(memory / 16 / 8)


@pytest.mark.parametrize("gigabytes", [2, 8, 16, 24, 32, 48, 64, 128])
def test_traffic_follows_a_workers_memory_and_not_a_threads(gigabytes):
    n, memory = 10**6, gigabytes * 10**9
    plan = ct.plan("ik,kj->ij", (n, n), (n, n), workers=1000, threads=32, memory=memory)
    assert plan.peak_memory <= memory
    for_memory = 2 * n**3 / sqrt(memory / 8)
    for_workers = 1000 * 3 * (n**3 / 1000) ** (2 / 3)
    assert plan.bytes_moved <= 8 * max(1.3 * for_memory, 1.11 * for_workers)


def test_a_hundred_operands():
    labels = [chr(0x100 + n) for n in range(101)]
    subscripts = ",".join(labels[n] + labels[n + 1] for n in range(100))
    shift = np.roll(np.eye(130), 1, axis=1)
    result = ct.einsum(f"{subscripts}->{labels[0]}{labels[-1]}", *[shift] * 100)
    assert_same(ct.compute(result), np.roll(np.eye(130), 100, axis=1))
    assert "more stages" in str(ct.explain(result))


def test_a_long_chain_of_results():
    x = np.array([1, 0])
    for _ in range(1500):
        x = ct.matmul([[1, 0], [1, 1]], x)
    assert ct.compute(x).tolist() == [1, 1500]


def test_a_plan_prints_in_80_columns_and_cannot_be_changed():
    shapes = [(300,) * 4, *[(300, 300)] * 4]
    plan = ct.plan("pqrs,pi,qj,rk,sl->ijkl", *shapes, workers=8, memory="2GB")
    assert max(map(len, str(plan).splitlines())) <= 80
    assert "8 workers of 4 threads" in str(plan)
    assert plan.flops == 4 * 2 * 300**5
    assert json.loads(json.dumps(plan._as_dict()))["peak_memory"] <= 2e9
    with pytest.raises(FrozenInstanceError):
        plan.tasks = 1


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        (("ij,jk", (2, 3), (4, 5)), {}, "plan .*3.*4"),
        (("ij", (2, -3)), {}, "shape 0"),
        (("ij", (2, 3)), {"workers": 0}, "workers"),
        (("ij", (2, 3)), {"memory": "1kB"}, "smallest"),
    ],
)
def test_a_bad_imagined_job_is_refused(arguments, keywords, words):
    with pytest.raises(ValueError, match=words):
        ct.plan(*arguments, **keywords)


PROBE = """<script>
const page = document.querySelector('.ct-plan'), bar = page.querySelector('.ct-peak');
document.title = JSON.stringify({
  text: page.innerText, images: page.querySelectorAll('img').length,
  grids: [...page.querySelectorAll('svg')].map(x => x.getBBox().width),
  share: bar.getBoundingClientRect().width / bar.parentNode.offsetWidth,
  overflow: document.documentElement.scrollWidth > innerWidth,
  colour: getComputedStyle(page).color,
});
</script>"""


@needs_browser
@pytest.mark.parametrize(("scheme", "colour"), [(1, "0, 0, 0"), (0, "255, 255, 255")])
def test_the_page_in_a_browser(scheme, colour, tmp_path):
    x = da.ones((4000, 4000), chunks=1000).map_blocks(np.copy, name="<img src=x>")
    plan = ct.explain(ct.matmul(x, x, memory="500MB"))
    seen = probed(plan._html_page(), PROBE, tmp_path, scheme)
    assert "ik,kj->ij" in seen["text"]
    assert ("<img src=x>" in seen["text"], seen["images"]) == (True, 0)
    assert seen["share"] == pytest.approx(plan.peak_memory / 500e6, abs=0.01)
    assert [width > 100 for width in seen["grids"]] == [True]
    assert not seen["overflow"]
    assert seen["colour"] == f"rgb({colour})"
    assert plan._repr_html_() in plan._html_page()


@pytest.mark.parametrize(
    ("side", "memory", "threads"), [(64, 30, 2), (64, 100, 8), (64, 50, 4), (80, 48, 2)]
)
def test_steps_are_not_fused_where_the_budget_would_repeat_them(side, memory, threads):
    shapes = [(side,) * 4, *[(side, side)] * 4]
    plan = ct.plan("pqrs,pi,qj,rk,sl", *shapes, threads=threads, memory=f"{memory}MB")
    assert plan.bytes_moved <= 8 * 8 * side**4


def test_a_corner_of_a_result_computes_only_itself(tmp_path):
    np.save(tmp_path / "a.npy", a := values(4000, 50))
    corner = (ct.matmul(tmp_path / "a.npy", a.T) + 1)[5:15, 20:10:-1]
    assert ct.explain(corner).flops <= 2 * 10 * 10 * 50 + 100
    assert_same(ct.compute(corner), (a[5:15] @ a.T + 1)[:, 20:10:-1])


@pytest.mark.parametrize(
    ("side", "workers", "threads", "memories"),
    [slow((500, 1000, 16, ["2GB", "8GB", "64GB"])), (150, 16, 8, ["1GB", "4GB"])],
)
def test_more_memory_never_makes_a_plan_far_worse(side, workers, threads, memories):
    job = ["pqrs,pi,qj,rk,sl->ijkl", (side,) * 4, *[(side, side)] * 4]
    plans = [
        pipeline_behind(ct.plan, *job, workers=workers, threads=threads, memory=x)
        for x in memories
    ]
    first, *others = (x.seconds for x in plans)
    assert max(others) < 2 * first


@pytest.mark.parametrize(
    ("workers", "threads", "memory"),
    [(100, 64, "1GB"), (4, 8, "100MB"), (None, 64, "60MB")],
)
def test_a_tight_budget_is_not_met_by_one_long_task(workers, threads, memory):
    shapes = [(10**6, 10**6), (10**6,)]
    cluster = {"workers": workers, "threads": threads, "memory": memory}
    plan = pipeline_behind(ct.plan, "ij,j->i", *shapes, **cluster)
    stage = max(plan.stages, key=lambda x: x.seconds)
    assert stage.tasks * stage.threads >= plan.machine.slots > 4


def test_a_box_out_of_an_array_is_multiplied_where_it_lies():
    table = np.random.default_rng(0).integers(-3, 4, (40, 900, 700)) * 1.0
    a, b = table[5:, 100:, :600], table[0, :600, 50:]
    for x, copies in ((a, False), (table[5:, 100:, ::2][..., :300], True)):
        y = b[: x.shape[-1]]
        with dask.config.set({"contractile.compiled": False}):
            (stage,) = stages_of(ct.matmul(x, y))
        assert stage.stage_ir.inputs[0].layout.strided == copies
    assert_same(ct.compute(ct.matmul(a[:3], b)), a[:3] @ b)


def last_stage(subscripts, **sizes):
    terms = subscripts.split("->")[0].split(",")
    arrays = [np.empty([sizes[x] for x in term]) for term in terms]
    return stages_of(ct.einsum(subscripts, *arrays))[-1]


@pytest.mark.parametrize(
    ("subscripts", "sizes", "label"),
    [
        ("xgp,gp->xg", {"x": 3, "g": 40_000, "p": 100}, "g"),
        ("ijn,jkn->ikn", {"i": 3, "j": 3, "k": 3, "n": 10**6}, "n"),
        ("gp,g,gq->pq", {"g": 80_000, "p": 200, "q": 200}, "g"),
        (
            "abc,ia,jb,kc->ijk",
            {"a": 20, "b": 20, "c": 20, "i": 280, "j": 280, "k": 280},
            "i",
        ),
    ],
)
def test_each_thread_has_its_own_part_of_the_large_arrays(subscripts, sizes, label):
    stage = last_stage(subscripts, **sizes)
    cut = {x: n for x, n in stage.tile.items() if n < sizes[x]}
    assert cut == {label: sizes[label] // 4}


def test_a_product_is_not_transposed_for_a_loop_that_follows():
    stage = last_stage("ijk,jr,kr->ir", i=300, j=300, k=400, r=32)
    assert stage.steps[0].value.labels == ("i", "j", "r")
