"""Each assumption about Dask's private names, so that a new Dask says which broke."""

import inspect
import os
import re
import subprocess
import sys

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import key_split

import contractile as ct
from contractile.dask_interop import internals


def top_layer(array):
    return array.dask.layers[array.name]


def test_an_arrays_state_is_in_the_slots_that_we_replace():
    slots = {"dask", "__name", "_cached_keys", "__chunks", "_meta", "__dict__"}
    assert set(da.Array.__slots__) == slots


def test_dask_changes_an_array_only_through_four_attributes():
    changers = da.Array.__setitem__, da.Array.compute_chunk_sizes, da.core.handle_out
    text = "".join(map(inspect.getsource, changers))
    assigned = set(re.findall(r"\b(?:self|x|out)\.(\w+) = ", text))
    assert assigned == {"dask", "_name", "_chunks", "_meta"}


def test_resetting_the_cache_forgets_the_sizes():
    x = da.ones(3)
    assert x.size == 3 and "size" in vars(x)
    x._reset_cache()
    assert "size" not in vars(x)


def test_the_meta_has_the_type_of_the_blocks():
    assert (
        type(internals.meta_of(da.ma.masked_less(da.ones(2), 0))) is np.ma.MaskedArray
    )


def test_a_graph_has_no_state_but_its_layers_and_dependencies():
    state = set(vars(HighLevelGraph({}, {})))
    assert state == {"layers", "dependencies", "key_dependencies"}


def test_a_blockwise_task_names_its_arguments_by_position():
    assert internals.takes_blocks_in_order(top_layer(da.ones(2) + 1))
    assert not internals.takes_blocks_in_order(top_layer(da.ones(2)))


def test_from_array_uses_one_of_the_known_getters():
    stored = zarr.zeros(4)
    assert internals.slices_plainly(top_layer(da.from_array(stored, 2)))
    assert not internals.slices_plainly(top_layer(da.from_array(stored, 2, lock=True)))


def test_a_dtype_is_enforced_by_a_wrapper():
    task = top_layer(da.add(da.ones(2), 1, dtype="f4")).task
    assert internals.elementwise_call(task) == (np.add, {}, np.dtype("f4"))


def test_the_functions_of_a_cast_and_of_a_slice():
    x = da.ones(4, chunks=4)
    cast = top_layer(x.astype("f4")).task
    assert (cast.func, cast.kwargs) == (internals.ASTYPE, {"astype_dtype": "f4"})
    assert top_layer(x[1:])[x[1:].name, 0].func in internals.GETITEMS


def test_xarray_computes_our_arrays_together_with_dasks():
    both = xr.Dataset({"a": ("x", ct.asarray([1, 2]) + 1), "b": ("x", da.ones(2))})
    assert both.compute().a.values.tolist() == [2, 3]


def test_query_planning_is_refused_at_the_call():
    code = "import contractile as ct; print('imported'); ct.matmul([1], [1])"
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "true"}
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert run.stdout == "imported\n"
    assert "array.query-planning to be off" in run.stderr


def test_tasks_are_made_without_the_event_loop_of_a_client(client):
    """Its loop waits for this lock whenever a future is released."""
    doubled = ct.asarray(np.ones(4)) * 2
    doubled.__dask_keys__()
    with client._refcount_lock:
        client.loop.add_callback(client._inc_ref, "unused")
        future = client.compute(doubled)
    assert future.result().tolist() == [2] * 4


def test_the_scheduler_never_steals_the_tasks_that_cut_pieces():
    from distributed.stealing import fast_tasks

    key = f"{internals.NEVER_STOLEN}-{'0f' * 17}", 0
    assert key_split(key) in fast_tasks


def test_a_marked_task_is_queued_whatever_it_depends_on(client):
    def is_rootish(key, dask_scheduler):
        return dask_scheduler.is_rootish(dask_scheduler.tasks[key])

    graph = {x: Task(x, abs, TaskRef("first")) for x in ("plain", "marked")}
    graph |= {"first": Task("first", int), "marked": internals.queued(graph["marked"])}
    futures = client.get(graph, ["plain", "marked"], sync=False)
    assert client.gather(futures) == [0, 0]
    found = [client.run_on_scheduler(is_rootish, x.key) for x in futures]
    assert found == [False, True]
