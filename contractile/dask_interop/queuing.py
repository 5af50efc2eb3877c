"""Marks tasks for a cluster's queue."""

from __future__ import annotations

from dask.task_spec import Task


def queued(task: Task) -> Task:
    """Mark a task, so that a cluster's scheduler keeps it until a worker has room.

    Otherwise it would go at once to the worker that has its dependency, even if that
    only says that an earlier stage is done. Dask marks its own readers of files so.
    """
    return Task(task.key, task.func, *task.args, _data_producer=True)
