"""macOS and Windows, simulated: Linux's own calls are hidden, and theirs stood in for.

This shows which calls are made, and what is done with the answers. It cannot show that
a real Mac answers as its manual says.
"""

import ast
import builtins
import ctypes
import errno
import fcntl
import io
import mmap
import os
import re
import subprocess
import sys
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from test_power_loss import JOBS, Job, lose_power_at_every_step

import contractile as ct
from contractile.storage import disk, wrap_source
from contractile.system import attributes, cgroups, libc, maps, positioned
from contractile.system.open_files import is_open_only_to_read

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds on Linux")

F_FULLFSYNC, RENAME_SWAP, AT_FDCWD = 51, 2, -100
OpenFile = namedtuple("OpenFile", "path fd")
A = np.arange(12.0).reshape(3, 4)


def c_functions_of_macos():
    """Each has the signature that it has on macOS, and does its work through Linux."""
    linux = ctypes.CDLL(None, use_errno=True)

    def renamex_np(old, new, flags):
        assert flags == RENAME_SWAP
        return linux.renameat2(AT_FDCWD, old, AT_FDCWD, new, 2)

    def getxattr(path, name, value, size, position, options):
        assert (position, options) == (0, 0)
        return linux.getxattr(path, name, value, size)

    def setxattr(path, name, value, size, position, options):
        assert (position, options) == (0, 0)
        return linux.setxattr(path, name, value, size, 0)

    found = {f.__name__: mock.Mock(wraps=f) for f in (renamex_np, getxattr, setxattr)}
    return found | {"pread": linux.pread}


@pytest.fixture
def macos(monkeypatch, tmp_path):
    """Gives the C functions. ``full_flush`` is what ``F_FULLFSYNC`` does."""
    functions = c_functions_of_macos()
    system = SimpleNamespace(**functions, full_flush=mock.Mock())
    real_fcntl, real_open, real_files = fcntl.fcntl, open, psutil.Process.open_files

    def fcntl_of_macos(descriptor, command, *rest):
        if command == F_FULLFSYNC:
            return system.full_flush(descriptor)
        return real_fcntl(descriptor, command, *rest)

    def open_without_proc(file, *arguments, **keywords):
        # On macOS, threadpoolctl and psutil (which reads /proc/PID) have other means.
        ours = sys._getframe(1).f_globals["__name__"] != "threadpoolctl"
        if ours and str(file).startswith(("/proc/self", "/sys/")):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", file)
        return real_open(file, *arguments, **keywords)

    def open_files(process):
        return [OpenFile(x.path, x.fd) for x in real_files(process)]

    for name in ("getxattr", "setxattr", "posix_fadvise", "fdatasync"):
        monkeypatch.delattr(os, name)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE")
    monkeypatch.delattr(psutil, "RLIMIT_AS")
    monkeypatch.setattr(attributes, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(libc, "function", functions.get)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fcntl_of_macos)
    monkeypatch.setattr(psutil.Process, "open_files", open_files)
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", open_without_proc)
    assert cgroups.memory_limit() is None
    return system


def test_a_memory_map_keeps_the_budget_and_resumes(macos, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((5000, 1000)))
    mapped, output = np.load(tmp_path / "a.npy", mmap_mode="r"), tmp_path / "sum.npy"
    total = ct.asarray(mapped[1:]).sum(0)
    assert "outside the memory promise" not in repr(ct.explain(total, memory="20MB"))
    ct.store(total, output, memory="20MB", resume=True)
    first = output.stat().st_ino
    ct.store(total, output, memory="20MB", resume=True)
    assert output.stat().st_ino == first
    np.testing.assert_array_equal(np.load(output), np.full(1000, 4999))

    # Pages that were read through the map would count as resident.
    (pages,) = (
        x for x in psutil.Process().memory_maps() if x.path == str(mapped.filename)
    )
    assert pages.rss < 2**21


def test_a_map_is_not_taken_for_another_file_at_its_path(macos, tmp_path):
    np.save(path := tmp_path / "a\nb.npy", A)
    old = np.load(path, mmap_mode="r")
    assert wrap_source(old).locations() == (str(path),)
    path.rename(tmp_path / "moved.npy")
    assert not maps.is_map_of(old.base, str(path))
    np.save(path, -A)
    new = np.load(path, mmap_mode="r")
    assert [maps.is_map_of(x.base, str(path)) for x in (old, new)] == [False, True]
    np.testing.assert_array_equal(ct.compute(ct.asarray(old) - new), 2 * A)
    with mmap.mmap(-1, 4096) as anonymous:
        assert not maps.is_map_of(anonymous, str(path))


@pytest.mark.parametrize("name", ["npy", "zarr"])
def test_an_output_outlasts_a_loss_of_power(macos, name, tmp_path):
    @contextmanager
    def only_full_flushes_count():
        macos.full_flush = os.fsync  # At this point, that of the simulated disk.
        with mock.patch.object(os, "fsync"):
            yield
        macos.full_flush = mock.Mock()

    job = Job(JOBS[name].name, context=only_full_flushes_count)
    lose_power_at_every_step(job, tmp_path)
    assert macos.renamex_np.called == (name == "zarr")


def test_fsync_stands_in_only_where_a_full_flush_is_not_offered(macos, tmp_path):
    with mock.patch.object(os, "fsync") as fsync:
        macos.full_flush.side_effect = OSError(errno.EIO, "the disk has failed")
        with pytest.raises(OSError, match="the disk has failed"):
            disk.flush(str(tmp_path))
        assert not fsync.called
        macos.full_flush.side_effect = OSError(errno.ENOTSUP, "as on SMB")
        disk.flush(str(tmp_path))
        assert fsync.called


def test_extended_attributes(macos, tmp_path):
    (path := tmp_path / "file").touch()
    assert attributes.read_attribute(str(path), "user.note") is None
    if not attributes.write_attribute(str(path), "user.note", b"a\0b"):
        assert macos.setxattr.called
        pytest.skip("this file system has no extended attributes")
    assert attributes.read_attribute(str(path), "user.note") == b"a\0b"
    assert not attributes.write_attribute(str(tmp_path / "gone"), "user.note", b"a")


def test_the_modes_of_open_files(macos, tmp_path):
    (path := tmp_path / "file").touch()
    assert not is_open_only_to_read(str(path))
    with open(path):
        assert is_open_only_to_read(str(path))
        with open(path, "r+"):
            assert not is_open_only_to_read(str(path))


def test_tasks_read_the_file_of_a_netcdf4_variable_themselves(macos, tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 4)
        file.createVariable("a", "f8", "x")[:] = A[0]
        assert not wrap_source(file["a"]).portable
    with netcdf.Dataset(tmp_path / "a.nc") as file:
        assert wrap_source(file["a"]).portable


def test_no_read_or_write_is_as_long_as_macos_refuses():
    def transfer(descriptor, data, offset):
        size = len(data[0] if isinstance(data, tuple) else data)
        if size >= 2**31:
            raise OSError(errno.EINVAL, "Invalid argument")
        done.append((offset, offset + size))
        return size

    done, untouched = [], np.empty(2**31 + 5, np.uint8).data
    with mock.patch.multiple(os, pwrite=transfer, preadv=transfer):
        positioned.write_at(0, untouched, 7)
        edges = [7, *(stop for _, stop in done)]
        assert [start for start, _ in done] == edges[:-1]
        assert edges[-1] == 7 + len(untouched)
        assert positioned.read_at(0, untouched, 0) > 0


def test_windows_is_told_to_use_wsl():
    script = (
        "import sys, importlib.metadata; sys.modules['fcntl'] = None; "
        "sys.platform = 'win32'; import contractile"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert re.match(r"ImportError: .*Use WSL", done.stderr.splitlines()[-1])


DIFFERING = re.compile(
    r"""
    (fcntl|resource|platform|msvcrt)\b.* | sys\.platform | ctypes\.(cdll|get_errno)
    | os\.(name|uname|fsync|fdatasync|\w+xattr|posix_f\w+|sched_\w+|p(read|write)v?)
    | os\.(lockf|sendfile|copy_file_range|memfd_create|O_(TMPFILE|DIRECT|PATH|NOATIME))
    | mmap\.(MADV|MAP)_\w+ | psutil\.RLIM\w+
    | .*\.(madvise|open_files|memory_maps|cpu_affinity|rlimit|io_counters)\(\)
    | ctypes\.CDLL\(None\) | '/(proc|sys)/.*
    """,
    re.VERBOSE,
)


def calls_that_differ(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [x.name for x in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{x.name}" for x in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            if node.value.id in ("os", "sys", "ctypes", "mmap", "psutil"):
                names.append(ast.unparse(node))
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            first = ast.unparse(node.args[0]) if node.args else ""
            names.append(f"{called}({first if called == 'ctypes.CDLL' else ''})")
        elif isinstance(node, ast.Constant):
            names.append(repr(node.value))
    return sorted(filter(DIFFERING.fullmatch, names))


def test_calls_that_differ_between_systems_are_made_in_one_package():
    root = Path(ct.__file__).parent
    found = {
        str(path.relative_to(root)): calls
        for path in root.rglob("*.py")
        if (calls := calls_that_differ(path.read_text()))
    }
    assert {
        path: x for path, x in found.items() if not path.startswith("system/")
    } == {}
    # These show that the search finds each kind.
    assert "ctypes.CDLL(None)" in found["system/libc.py"]
    assert "'/proc/self/cgroup'" in found["system/cgroups.py"]
    assert {"fcntl", "os.fsync"} <= set(found["system/flushing.py"])
    assert "psutil.Process().open_files()" in found["system/open_files.py"]
