"""The threads that are kept between jobs."""

import threading
import weakref

import numpy as np

from contractile.scheduler_config.pools import borrowed_pool


def test_a_thread_lets_go_of_the_arguments_before_the_result_is_known():
    go, operand, alive_when_done = threading.Event(), np.ones(3), []
    alive, done = weakref.ref(operand), threading.Event()
    with borrowed_pool(1) as pool:
        future = pool.submit(lambda x: go.wait() and len(x), operand)
        future.add_done_callback(lambda _: alive_when_done.append(alive() is not None))
        future.add_done_callback(lambda _: done.set())
        del operand
        go.set()
        done.wait()
    assert (future.result(), alive_when_done) == (3, [False])
