"""The scheduler of a job's own tasks on local threads."""

import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from dask.callbacks import Callback
from dask.task_spec import DataNode, Task, TaskRef
from forcing import forced

import contractile as ct
from contractile.dask_interop.local_tasks import run_tasks


def run(tasks, keys, threads):
    with ThreadPoolExecutor(threads + 1) as pool:
        return run_tasks({x.key: x for x in tasks}, keys, pool, threads, is_ours=True)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_random_graphs_give_dasks_values_and_run_the_same_tasks_once(threads):
    for seed in range(20):
        rng, ran = random.Random(seed), []

        def mix(n, *values, ran=ran):
            ran.append(n)
            return hash((n, *values))

        tasks = [DataNode("0", 7)]
        for n in range(1, 40):
            read = rng.sample(tasks, rng.randint(0, min(n, 3)))
            tasks.append(Task(str(n), mix, n, *(TaskRef(x.key) for x in read)))
        keys = [x.key for x in rng.choices(tasks, k=seed % 4)]
        found, ours = run(tasks, keys, threads), sorted(ran)
        ran.clear()
        assert found == list(dask.get({x.key: x for x in tasks}, keys))
        assert ours == sorted(ran)


def test_tasks_that_become_ready_together_get_all_the_threads_and_no_more():
    barrier, names = threading.Barrier(3, timeout=60), set()

    def meet(_):
        names.add(threading.get_ident())
        barrier.wait()

    tasks = [Task(str(n), meet, TaskRef("first")) for n in range(9)]
    run([Task("first", int), *tasks], [x.key for x in tasks], 3)
    assert len(names) == 3


def test_a_tree_of_sums_holds_one_value_for_each_level():
    alive, most = weakref.WeakValueDictionary(), []

    def made(*_):
        alive[len(most)] = value = np.zeros(1)
        most.append(len(alive))
        return value

    tasks = level = [Task(("leaf", n), made) for n in range(32)]
    while len(level) > 1:
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [Task(("sum", *a.key), made, a.ref(), b.ref()) for a, b in pairs]
        tasks = tasks + level
    run(tasks, [level[0].key], 1)
    assert max(most) == 7


def test_an_error_is_raised_while_other_tasks_run_and_no_more_start():
    running, release, later = threading.Event(), threading.Event(), []

    def fail():
        assert running.wait(60)
        raise KeyError("lost")

    tasks = [Task("slow", lambda: running.set() or release.wait(60)), Task("bad", fail)]
    graph = {x.key: x for x in [*tasks, Task("later", later.append, 1)]}
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(KeyError, match="lost"):
            run_tasks(graph, list(graph), pool, 2, is_ours=True)
        release.set()
    assert not later


def test_dasks_diagnostics_see_a_jobs_tasks():
    seen = []
    with forced(eager=False), Callback(pretask=lambda key, *_: seen.append(key)):
        assert ct.compute(ct.asarray(np.ones(9)).sum()) == 9
    assert seen
