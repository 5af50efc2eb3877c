"""Finding resources, limiting BLAS, starting clusters and connecting to them."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import dask
import dask.array as da
import psutil
import pytest
from distributed import Client, LocalCluster, Security, get_client
from threadpoolctl import threadpool_info, threadpool_limits

from contractile.scheduler_config import (
    Resources,
    active_client,
    arrangement,
    available_memory,
    blas,
    cluster,
    connect,
    find_resources,
    machine,
    parse_memory,
    single_threaded_blas,
)
from contractile.scheduler_config.pools import borrowed_pool
from contractile.scheduler_config.workers import assumed
from contractile.system import cgroups
from contractile.system.processor import has_avx512

MB, MiB = 10**6, 2**20
AVX512 = has_avx512()
LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(autouse=True)
def _no_allocation(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)


@pytest.fixture
def slurm(monkeypatch):
    """Sets Slurm's variables, on a machine large enough not to be the limit."""
    monkeypatch.setattr(machine, "_system_cores", lambda: 64)
    monkeypatch.setattr(machine, "_system_memory", lambda: 10**12)

    def grant(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return grant


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def assert_gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert [process.cmdline() for process in processes if alive(process)] == []


# Sizes


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("2GB", 2 * 10**9),
        (" 2.5 gb ", 25 * 10**8),
        ("4GiB", 4 * 2**30),
        ("500M", 500 * MB),
        ("1e9", 10**9),
        ("2", 2),
        (2, 2),
        (2e9, 2 * 10**9),
    ],
)
def test_parse_memory(given, size):
    assert parse_memory(given) == size


@pytest.mark.parametrize(
    "given", ["2 gigs", "2,5GB", "2 5GB", "", "GB", "50%", "1e999"]
)
def test_parse_memory_refuses_what_is_no_size(given):
    with pytest.raises(ValueError, match=f"memory '{given}' is not a size.*'2.5GB'"):
        parse_memory(given)


@pytest.mark.parametrize("given", [-1, "-2GB", 0, 0.5, float("inf"), float("nan")])
def test_parse_memory_refuses_impossible_sizes(given):
    with pytest.raises(ValueError, match="must be a positive, finite size"):
        parse_memory(given)


@pytest.mark.parametrize("given", [True, None, [2]])
def test_parse_memory_refuses_other_types(given):
    with pytest.raises(TypeError, match="number of bytes or a size"):
        parse_memory(given)


# Local resources


def test_local_defaults():
    found = find_resources()
    assert (found.workers, found.hosts, found.distributed) == (1, 1, False)
    assert 1 <= found.threads <= os.cpu_count()
    assert 0 < found.memory <= psutil.virtual_memory().total // 2
    assert find_resources() == found


def test_local_job_does_not_import_distributed():
    code = """
import sys
from contractile.scheduler_config import active_client, find_resources
print(find_resources().distributed, active_client(), "distributed" in sys.modules)
"""
    assert python(code) == "False None False"


@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({"num_workers": 7}, 7),
        ({"num_workers": 7, "scheduler": "synchronous"}, 1),
        ({"num_workers": 7, "scheduler": dask.get}, 1),
        ({"scheduler": ThreadPoolExecutor(5)}, 5),
        ({"pool": ThreadPoolExecutor(3)}, 3),
    ],
)
def test_threads_follow_dask_configuration(settings, threads):
    with dask.config.set(settings):
        assert find_resources().threads == threads


def test_memory_argument_beats_configuration():
    with dask.config.set({"contractile.memory": "300MB"}):
        assert find_resources().memory == 300 * MB
        assert find_resources("1GB").memory == 1000 * MB


def test_bad_setting_is_named():
    with (
        dask.config.set({"contractile.memory": "lots"}),
        pytest.raises(ValueError, match="contractile.memory in Dask's.*'lots'"),
    ):
        find_resources()


@linux_only
def test_affinity_limits_threads():
    code = """
import os
from contractile.scheduler_config import find_resources
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(find_resources().threads)
"""
    assert python(code) == "1"


@pytest.mark.parametrize(
    ("variables", "threads", "mebibytes"),
    [
        ({"CPUS_PER_TASK": 4, "MEM_PER_NODE": 8000}, 4, 8000),
        ({"CPUS_ON_NODE": 6, "MEM_PER_CPU": 500}, 6, 3000),
        # Three copies of the program share the node.
        (
            {"CPUS_ON_NODE": 6, "MEM_PER_NODE": 900, "STEP_TASKS_PER_NODE": "3(x8),2"},
            2,
            300,
        ),
    ],
)
def test_job_keeps_to_its_allocation(slurm, variables, threads, mebibytes):
    slurm(**variables)
    assert find_resources() == Resources(
        1, threads, mebibytes * MiB // 2, 1, False, AVX512
    )


def test_allocation_of_all_memory(slurm):
    slurm(MEM_PER_NODE=0)
    assert find_resources().memory == 10**12 // 2


def test_available_memory_counts_what_is_held(slurm):
    held = psutil.Process().memory_info().rss // MiB
    slurm(MEM_PER_NODE=held + 100)
    assert available_memory() == pytest.approx(100 * MiB, rel=0.2)


CGROUP_TREES = {
    "0::/job/step": {
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
        "job/cpu.max": "250000 100000",
        "job/step/memory.max": "max",
        "job/step/cpu.max": "max 100000",
        "other/memory.max": "5",
    },
    "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/other": {
        "memory/job/memory.limit_in_bytes": "1000",
        "memory/job/memory.usage_in_bytes": "700",
        "memory/job/memory.stat": "inactive_file 0\ntotal_inactive_file 300",
        "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        "memory/other/memory.limit_in_bytes": "5",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "250000",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/job/step/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", CGROUP_TREES, ids=["v2", "v1"])
def test_limits_of_nested_cgroups(membership, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    assert (cgroups.cores(), cgroups.memory_limit()) == (None, None)

    for name, text in {"membership": membership, **CGROUP_TREES[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroups.cores(), cgroups.memory_limit()) == (3, 1000)
    assert available_memory() == 600


# BLAS


def blas_threads():
    return {
        lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"
    }


@pytest.fixture
def two_blas_threads():
    # This thread now owns OpenBLAS, so threadpoolctl ignores plain calls from others.
    with threadpool_limits(2, "blas"):
        if blas_threads() != {2}:
            pytest.skip("this BLAS has no threads to limit")
        yield


def test_blas_limit_nests_and_survives_errors(two_blas_threads):
    with pytest.raises(KeyError), single_threaded_blas():
        with single_threaded_blas():
            assert blas_threads() == {1}
        assert blas_threads() == {1}
        raise KeyError
    assert blas_threads() == {2}


def test_last_thread_out_restores_blas(two_blas_threads):
    first, last = single_threaded_blas(), single_threaded_blas()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(first.__enter__).result()
        other.submit(last.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert other.submit(blas_threads).result() == {1}
        other.submit(last.__exit__, None, None, None).result()
        assert blas_threads() == {2}


def test_blas_limit_under_many_tasks(two_blas_threads):
    def task(_):
        with single_threaded_blas():
            return blas_threads()

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(task, range(60))) == {1}
    assert blas_threads() == {2}


class PerThreadLibrary(threading.local):
    """Like MKL, which keeps a setting for each calling thread."""

    user_api, internal_api, count = "blas", "mkl", 8

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


def test_per_thread_blas_is_limited_in_every_thread(monkeypatch):
    library = PerThreadLibrary()
    found = SimpleNamespace(lib_controllers=[library])
    monkeypatch.setattr(blas, "get_cached_controller", lambda: found)

    def task():
        with single_threaded_blas():
            inside = library.count
        return inside, library.count

    with single_threaded_blas(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(task).result() == (1, 8)
        assert library.count == 1
    assert library.count == 8


# A user's own cluster


@pytest.fixture
def own_cluster():
    """Seven workers: more than some releases of ``scheduler_info`` list unasked."""
    with LocalCluster(
        n_workers=7,
        threads_per_worker=2,
        processes=False,
        protocol="tcp",
        memory_limit="600MB",
        **LOOPBACK,
    ) as started:
        yield started


@pytest.fixture
def _workers_ignore_memory():
    # Workers inside this process would count all of pytest's memory as theirs.
    keys = [f"distributed.worker.memory.{name}" for name in ("spill", "pause")]
    with dask.config.set(dict.fromkeys(keys, False)):
        yield


@pytest.mark.usefixtures("_workers_ignore_memory")
def test_resources_of_a_client(own_cluster):
    with Client(own_cluster.scheduler_address) as client:
        assert active_client() is client
        assert find_resources() == Resources(7, 2, 210 * MB, 1, True, AVX512)
        assert find_resources("50MB").memory == 50 * MB

        def inside_task():
            return get_client() is not None and active_client() is None

        assert client.submit(inside_task).result()
        for scheduler in ("threads", "synchronous"):
            with dask.config.set(scheduler=scheduler):
                assert active_client() is None
        with dask.config.set(scheduler=client.get):
            assert active_client() is client
    assert not find_resources().distributed


def test_cluster_without_workers(monkeypatch):
    """Nothing says how many will come, so the plan fills this machine."""
    monkeypatch.setattr(machine, "_system_cores", lambda: 6)
    size = {"threads_per_worker": 3, "memory_limit": "600MB"}
    with LocalCluster(n_workers=0, **size, **LOOPBACK) as empty:
        with Client(empty):
            assert find_resources() == Resources(2, 3, 210 * MB, 1, True, on_demand=1)
        with Client(empty.scheduler_address):
            assert find_resources() == Resources(6, 1, 1050 * MB, 1, True, on_demand=5)


def pretend_client(monkeypatch, workers, manager=None):
    info = {"address": "tls://head:1", "workers": dict(enumerate(workers))}
    info["n_workers"] = len(workers)
    client = SimpleNamespace(cluster=manager, scheduler_info=lambda n_workers: info)
    monkeypatch.setattr(
        "contractile.scheduler_config.resources.active_client", lambda: client
    )
    monkeypatch.setattr(
        "contractile.scheduler_config.resources.traits_of",
        lambda *_: [assumed()] * len(workers),
    )


def test_unequal_workers(monkeypatch):
    workers = [
        {"host": "a", "nthreads": 2, "memory_limit": 1000 * MB},
        {"host": "a", "nthreads": 8, "memory_limit": 4000 * MB},
        {"host": "b", "nthreads": 4, "memory_limit": 2000 * MB},
    ]
    pretend_client(monkeypatch, workers)
    assert find_resources() == Resources(3, 8, 450 * MB, 2, True)


def test_queued_workers_count_as_other_hosts(monkeypatch):
    options = {"config_name": "slurm", "cores": 8, "processes": 2, "memory": "2GB"}
    manager = SimpleNamespace(plan={0, 1, 2, 3}, new_spec={"options": options})
    pretend_client(monkeypatch, [], manager)
    assert find_resources() == Resources(4, 4, 450 * MB, 4, True, queued=4)


@pytest.mark.parametrize(("maximum", "workers"), [(500, 500), (float("inf"), 64)])
def test_adaptive_queue_counts_as_many_hosts(monkeypatch, maximum, workers):
    adaptive = SimpleNamespace(state="running", maximum=maximum)
    present = [{"host": "a", "nthreads": 2, "memory_limit": 1000 * MB}]
    pretend_client(
        monkeypatch, present, SimpleNamespace(plan={0, 1}, _adaptive=adaptive)
    )
    absent = {"on_demand": workers - 2, "queued": 1}
    expected = Resources(workers, 2, 450 * MB, workers, True, **absent)
    assert find_resources() == expected


# Connecting


def test_connect_by_address_and_by_file(tmp_path):
    file = str(tmp_path / "scheduler file.json")
    writing = {"scheduler_file": file}
    with LocalCluster(n_workers=0, scheduler_kwargs=writing, **LOOPBACK) as running:
        for way in ({"address": running.scheduler_address}, writing):
            with connect(**way) as client:
                assert active_client() is client
                assert client.scheduler.address == running.scheduler_address
            assert active_client() is None


def test_connect_with_bad_file(tmp_path):
    file = tmp_path / "scheduler.json"
    with pytest.raises(FileNotFoundError, match="scheduler.json' does not exist"):
        connect(scheduler_file=str(file)).__enter__()
    file.write_text('{"addr')
    with pytest.raises(OSError, match="not a Dask scheduler file"):
        connect(scheduler_file=str(file)).__enter__()
    with pytest.raises(ValueError, match="either"):
        connect().__enter__()


def test_unreachable_scheduler_leaves_dask_usable():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # Ours, and nothing listens on it.
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        start = time.monotonic()
        with pytest.raises(ConnectionError, match=f"Dask scheduler at {address}"):
            connect(address).__enter__()
    assert time.monotonic() - start < 15
    assert da.ones(3).sum().compute() == 3


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:port", "ftp://127.0.0.1:1"])
def test_malformed_address(address):
    with pytest.raises(ConnectionError, match="check the address"):
        connect(address).__enter__()


def client_keys(security):
    return {
        "distributed.comm.tls.ca-file": security.tls_ca_file,
        "distributed.comm.tls.client.cert": security.tls_client_cert,
        "distributed.comm.tls.client.key": security.tls_client_key,
        "distributed.comm.timeouts.connect": "2s",
    }


def test_connect_over_tls_through_configuration():
    right, wrong = Security.temporary(), Security.temporary()
    with LocalCluster(n_workers=0, security=right, **LOOPBACK) as running:
        address = running.scheduler_address
        with pytest.raises(ConnectionError, match="does not set.*tls.ca-file"):
            connect(address).__enter__()
        with (
            dask.config.set(client_keys(wrong)),
            pytest.raises(ConnectionError, match="accepts the keys"),
        ):
            connect(address).__enter__()
        with dask.config.set(client_keys(right)), connect(address) as client:
            assert client.scheduler_info()["address"] == address


# Starting a cluster


def worker_view():
    """Workers find this only if they share the import path of the driver."""
    return dask.config.get("contractile.scratch")


def listening(processes):
    connections = (item for process in processes for item in process.net_connections())
    return {item.laddr for item in connections if item.status == psutil.CONN_LISTEN}


def test_cluster_on_this_machine(capfd):
    me, environment, local = psutil.Process(), dict(os.environ), find_resources()
    others, sockets = set(me.children(recursive=True)), listening([me])
    with (
        pytest.raises(KeyError),
        dask.config.set({"contractile.scratch": "some folder"}),
        cluster(workers=2, threads=3, memory="300MB") as client,
    ):
        started = set(me.children(recursive=True)) - others
        assert find_resources() == Resources(2, 3, 300 * MB, 1, True, AVX512)
        workers = client.scheduler_info()["workers"].values()
        assert [worker["memory_limit"] for worker in workers] == [750 * MB] * 2
        assert client.submit(worker_view).result() == "some folder"

        ours = listening([me, *started]) - sockets
        assert len(ours) >= 5
        assert {address.ip for address in ours} == {"127.0.0.1"}
        raise KeyError

    assert_gone(started)
    assert listening([me]) == sockets
    assert (find_resources(), dict(os.environ)) == (local, environment)
    assert capfd.readouterr().err == ""


# It has no `if __name__ == "__main__"`, which LocalCluster would need.
DRIVER = """
import os, signal, sys
from contractile.scheduler_config import cluster

for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
with cluster(workers=1, threads=1) as client:
    for _ in sys.stdin:
        print(client.submit(os.getpid, pure=False).result(), flush=True)
"""


@linux_only
def test_workers_outlive_signals_but_not_the_driver(tmp_path):
    (tmp_path / "driver.py").write_text(DRIVER)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, tmp_path / "driver.py"]
    with subprocess.Popen(command, start_new_session=True, **pipes) as driver:

        def worker_pid():
            print(file=driver.stdin, flush=True)
            return int(driver.stdout.readline())

        first = worker_pid()
        started = psutil.Process(driver.pid).children(recursive=True)
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        for process in started:  # as a batch system does
            process.terminate()
        time.sleep(0.5)
        assert worker_pid() == first

        driver.kill()
    assert_gone(started)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"workers": 0}, ValueError, "workers must be at least 1, not 0"),
        ({"threads": 1.5}, TypeError, "threads must be an integer, not 1.5"),
        ({"memory": "2 gigs"}, ValueError, "'2 gigs' is not a size"),
        ({"slurm": True}, ValueError, "not a Slurm allocation.*sbatch or salloc"),
    ],
)
def test_cluster_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        cluster(**arguments).__enter__()


# Slurm, with scripts in place of its commands. tests/system uses the real ones.

SRUN = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do
    case $1 in --nodelist=*) nodes=${1#*=}; export SLURMD_NODENAME=${nodes%%,*}; esac
    shift
done
exec "$@"
"""
SCONTROL = """#!/bin/sh
if [ "$2" = hostnames ]; then echo "$3" | tr , '\\n'; else echo "$JOB_RECORD"; fi
"""
FIRST, SECOND = "127.0.0.1", "127.0.0.2"


@pytest.fixture
def two_nodes(slurm, tmp_path, monkeypatch):
    for name, script in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    slurm(JOB_ID=1, JOB_NODELIST=f"{FIRST},{SECOND}")
    slurm(JOB_CPUS_PER_NODE="8,12", MEM_PER_NODE=4000)


@pytest.mark.parametrize(
    ("cores", "asked", "per_task", "groups"),
    [
        ("8(x2)", (None, None), 8, [(2, 8)]),
        ("8(x2)", (None, None), "", [(8, 2)]),
        ("8(x2)", (None, 4), 8, [(4, 4)]),
        ("8(x2)", (3, None), 8, [(2, 4), (1, 8)]),
        ("8,12", (None, None), 8, [(1, 8), (2, 6)]),
        ("8,12", (5, 4), "", [(2, 4), (3, 4)]),
        ("8,12", (1, None), "", [(1, 12)]),
        ("64,1", (None, None), "", [(8, 8), (1, 1)]),
        ("64,1", (None, 16), "", [(4, 16), (1, 1)]),
        ("1,64", (3, None), "", [(1, 1), (2, 32)]),
    ],
)
def test_allocation_is_shared(two_nodes, slurm, cores, asked, per_task, groups):
    slurm(JOB_CPUS_PER_NODE=cores, CPUS_PER_TASK=per_task)
    shared = arrangement.across_allocation(*asked, None).groups
    assert [(group.workers, group.threads) for group in shared] == groups
    for group in shared:
        options = dict(word.partition("=")[::2] for word in group.prefix)
        assert int(options["--ntasks"]) == group.workers
        assert int(options["--cpus-per-task"]) == group.threads
        on_node = group.memory_limit * int(options["--ntasks-per-node"])
        assert 3000 * MiB < on_node < 4000 * MiB


def memory_limits():
    groups = arrangement.across_allocation(2, None, None).groups
    return [group.memory_limit + 330 * MB for group in groups]  # driver and nanny


@pytest.mark.parametrize("in_environment", [0, 500])
def test_each_node_has_the_memory_that_the_job_holds(
    two_nodes, slurm, monkeypatch, in_environment
):
    slurm(MEM_PER_NODE=in_environment)
    record = (
        f"JobId=1 NumNodes=2   Nodes={FIRST} CPU_IDs=0-7 Mem=9000 GRES= "
        f"  Nodes={SECOND} CPU_IDs=0-3,8-15 Mem=2000 GRES= MinMemoryNode=0\n"
        f"JobId=12 ArrayJobId=1   Nodes={SECOND} CPU_IDs=4 Mem=77 GRES="
    )
    monkeypatch.setenv("JOB_RECORD", record)
    assert memory_limits() == [9000 * MiB, 2000 * MiB]


def test_step_on_a_single_node_is_not_taken_for_the_job(two_nodes, slurm, monkeypatch):
    slurm(JOB_NODELIST="n1", JOB_CPUS_PER_NODE=1, MEM_PER_NODE=700, STEP_ID=0)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    monkeypatch.setenv("JOB_RECORD", "JobId=1   Nodes=n1 CPU_IDs=0 Mem=9000 GRES=")
    (group,) = arrangement.across_allocation(None, None, None).groups
    assert group.memory_limit + 330 * MB == 9000 * MiB


def test_memory_for_each_core_follows_the_node(two_nodes, slurm):
    slurm(MEM_PER_NODE="", MEM_PER_CPU=500)
    assert memory_limits() == [4000 * MiB, 6000 * MiB]


def test_nodes_are_asked_where_slurm_counts_no_memory(two_nodes, slurm):
    slurm(JOB_NODELIST=FIRST, JOB_CPUS_PER_NODE=1, MEM_PER_NODE=0)
    (group,) = arrangement.across_allocation(None, None, None).groups
    real = min(psutil.virtual_memory().total, cgroups.memory_limit() or 2**63)
    assert group.memory_limit + 330 * MB == real != machine.memory_limit()


def test_node_that_does_not_tell_its_memory(two_nodes, slurm, tmp_path):
    slurm(MEM_PER_NODE=0)
    (tmp_path / "srun").write_text(f"#!/bin/sh\necho memory {FIRST} 9; echo down >&2")
    with pytest.raises(OSError, match=f"cannot find the memory of {SECOND}: down"):
        memory_limits()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 4, "threads": 5}, "need 20 cores, .* room for 3 such"),
        ({"workers": 21}, "need 21 cores, but the allocation's nodes have 20"),
        ({"threads": 13}, "has at most 12 on a node"),
        ({"workers": 2, "memory": "4GB"}, "4,000 MB does not fit.*2,941 MB"),
    ],
)
def test_more_than_the_allocation_is_refused(two_nodes, arguments, message):
    with pytest.raises(ValueError, match=message):
        cluster(slurm=True, **arguments).__enter__()


def test_budget_at_which_workers_would_pause_is_refused(two_nodes):
    with (
        dask.config.set({"distributed.worker.memory.pause": 0.5}),
        pytest.raises(ValueError, match="2,000 MB does not fit.*1,782 MB"),
    ):
        cluster(slurm=True, workers=2, memory="2GB").__enter__()


def test_single_node_allocation_stays_on_loopback(two_nodes, slurm, monkeypatch):
    slurm(JOB_NODELIST="n1", JOB_CPUS_PER_NODE=8)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    shared = arrangement.across_allocation(None, None, None)
    assert (shared.host, shared.across_machines) == ("127.0.0.1", False)


@linux_only
def test_cluster_across_nodes_requires_tls(two_nodes, slurm):
    slurm(JOB_CPUS_PER_NODE="2,1")
    with cluster(workers=2, slurm=True) as client:
        assert sorted(client.nthreads().values()) == [1, 2]
        addresses = [client.scheduler.address, *client.nthreads()]
        assert [address[:16] for address in addresses] == ["tls://127.0.0.1:"] * 3
        assert client.submit(abs, -1).result() == 1
        assert dask.config.get("distributed.comm.tls.client.key") is None


@linux_only
def test_settings_of_an_outer_step_are_dropped(two_nodes, slurm, tmp_path, monkeypatch):
    slurm(CPU_BIND="mask_cpu:0x1", CPU_BIND_LIST="0x1", MEM_BIND="local", NTASKS=1)
    slurm(CPUS_PER_TASK=2, TRES_PER_TASK="cpu=2", GPUS_PER_TASK=1, HINT="nomultithread")
    slurm(HOSTFILE="hosts", DEBUG=1, STDINMODE="none", CONF="site.conf", TMPDIR="/fast")
    monkeypatch.setenv("SRUN_CPUS_PER_TASK", "2")
    (tmp_path / "srun").write_text(f"#!/bin/sh\nenv > '{tmp_path}/seen'")
    with pytest.raises(OSError, match="workers did not start"):
        cluster(workers=1, slurm=True).__enter__()
    names = (x.partition("=")[0] for x in (tmp_path / "seen").read_text().splitlines())
    assert {name for name in names if name.startswith(("SLURM_", "SRUN_"))} == {
        "SLURM_CONF",
        "SLURM_JOB_CPUS_PER_NODE",
        "SLURM_JOB_ID",
        "SLURM_JOB_NODELIST",
        "SLURM_TMPDIR",
    }


@linux_only
def test_failing_srun_is_reported(two_nodes, tmp_path):
    (tmp_path / "srun").write_text("#!/bin/sh\nexit 9")
    with pytest.raises(OSError, match="workers did not start.*status 9"):
        cluster(slurm=True).__enter__()
    assert active_client() is None


def test_threads_serve_the_next_job_but_never_two_at_once():
    with borrowed_pool(3) as first, borrowed_pool(3) as second:
        assert first is not second
    with borrowed_pool(3) as third:
        assert third is second


def test_an_error_waits_for_the_calls_that_still_run():
    with pytest.raises(KeyboardInterrupt), borrowed_pool(2) as pool:
        call = pool.submit(time.sleep, 0.2)
        raise KeyboardInterrupt
    assert call.done()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_starts_threads_of_its_own():
    def use():
        with borrowed_pool(1) as pool:
            assert pool.submit(abs, -1).result(timeout=20) == 1

    use()
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join()
    assert child.exitcode == 0
