"""The jobs in ``formats/version-2-jobs.zip``, and the setting that they ran in.

The second release made that archive by running this file. Never make it again, and
never change a case: a new version gets an archive of its own.

A record holds each input's path or URL, its time, and for a Zarr array its inodes. So
the jobs always run in one folder and against one port, under a lock, with the times put
back and with inodes that follow from the files' names.
"""

import fcntl
import json
import os
import shutil
import threading
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import netCDF4
import numpy as np
import xarray as xr
import zarr
from forcing import planning_with
from test_resuming import failing_after, points
from test_stored_programs import intermediates_in_scratch

import contractile as ct
import contractile.xarray
from contractile.kernels import SliceLoop

ARCHIVE = Path(__file__).with_name("formats") / "version-2-jobs.zip"
HOME = Path("/tmp/contractile-stored-jobs")
PORT = 28617
URL = f"http://me:PASSWORD@127.0.0.1:{PORT}/a.npy?version=3&X-Amz-Signature=SIGNATURE"
RECEIPT = "user.contractile.job"

A, B = (np.arange(n * 8.0).reshape(n, 8) % 7 - 3 for n in (12, 16))
D = np.arange(16 * 10.0).reshape(16, 10) % 5 - 2
P = A @ B.T
A32, B32 = A.astype("f4"), B.astype("f4")
WEIGHTS = np.exp(P / 8) / np.exp(P / 8).sum(1, keepdims=True)
CHUNKS = (6, 8)
COORDINATES = {"i": np.arange(12) * 0.5, "j": list("abcdefghijklmnop")}


@dataclass(frozen=True)
class Case:
    build: Callable[[], list]
    expected: Callable[[], list]
    targets: tuple[str, ...] = ("out.npy",)
    panels: int = 5
    """How many were computed before the job was stopped."""
    options: dict = field(default_factory=dict)
    prepare: Callable[[], None] = lambda: None
    """Makes the files that are there before the job."""
    in_scratch: bool = False
    labelled: str | None = None
    """The target of ``contractile.xarray.store``, which puts ``targets`` in it."""


def product(first=A):
    return ct.einsum("ik,jk->ij", first, B, chunks=CHUNKS)


def lazy(values=A):
    return ct.asarray(values)


def large():
    """A NumPy operand of just over 8 MiB."""
    return (np.arange(1026 * 1024.0) % 11 - 5).reshape(1026, 1024)


def softmax():
    scores = product() / 8
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def save_npy():
    np.save("a.npy", A)


def save_zarr():
    zarr.create_array("a.zarr", data=A, chunks=(6, 8))


def save_labelled_zarr_2():
    data = xr.Dataset({"a": (("i", "k"), A)})
    data.to_zarr("a.zarr", zarr_format=2, consolidated=False)


def save_packed(scale=0.5, offset=1.0, kind="NETCDF4"):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        file.createDimension("i", 12)
        file.createDimension("k", 8)
        packed = file.createVariable("a", "i2", ("i", "k"), fill_value=-999)
        packed.setncatts({"scale_factor": scale, "add_offset": offset})
        packed[:] = A


def make_array(zarr_format=3):
    old = np.full(P.shape, 99.0)
    zarr.create_array("held.zarr", data=old, chunks=CHUNKS, zarr_format=zarr_format)


def make_group():
    xr.Dataset({"a": (("i", "k"), A)}).to_zarr("g.zarr", consolidated=False)


def make_netcdf():
    xr.Dataset({"a": (("i", "k"), A)}).to_netcdf("d.nc")


def into(*targets, **more):
    return Case(lambda: [product()], lambda: [P], targets, **more)


def reading(first, prepare=lambda: None, **more):
    return Case(lambda: [product(first())], lambda: [P], prepare=prepare, **more)


def computing(build, expected, **more):
    return Case(lambda: [build()], lambda: [expected], **more)


def labelled(target, *targets):
    def build():
        return [product(), product() + 1]

    return Case(build, lambda: [P, P + 1], targets, labelled=target)


CASES = {
    # Every kind of target.
    "npy": into("out.npy"),
    "zarr": into("out.zarr"),
    "zarr-integers": computing(
        lambda: ct.einsum("ik,jk->ij", A.astype("i4"), B.astype("i4"), chunks=CHUNKS),
        P.astype("i4"),
        targets=("out.zarr",),
    ),
    "netcdf": into("out.nc"),
    "netcdf-variable": into("out.nc:c"),
    "netcdf-overwritten": into(
        "d.nc:c", prepare=make_netcdf, options={"overwrite": True}
    ),
    "netcdf-labelled": labelled("out.nc", "out.nc:p", "out.nc:q"),
    "group-variable": into("g.zarr/c", prepare=make_group),
    "group-labelled": labelled("g.zarr", "g.zarr/p", "g.zarr/q"),
    "existing": into("held.zarr", prepare=make_array),
    "existing-format-2": into("held.zarr", prepare=lambda: make_array(2)),
    "existing-copied-in": reading(
        lambda: da.from_array(A, chunks=(6, 4)).map_blocks(np.copy),
        make_array,
        targets=("held.zarr",),
        options={"job_id": "one"},
    ),
    # Every kind of input.
    "from-npy": reading(lambda: ct.open("a.npy"), save_npy),
    "from-npz": reading(lambda: ct.open("a.npz:a"), lambda: np.savez("a.npz", a=A)),
    "from-zarr": reading(lambda: ct.open("a.zarr"), save_zarr),
    "from-open-zarr": reading(lambda: zarr.open_array("a.zarr", mode="r"), save_zarr),
    "from-labelled-zarr-2": reading(lambda: ct.open("a.zarr/a"), save_labelled_zarr_2),
    "from-packed": reading(lambda: ct.open("a.nc:a"), save_packed),
    "from-packed-classic": reading(
        lambda: ct.open("a.nc:a"), lambda: save_packed(kind="NETCDF3_CLASSIC")
    ),
    "from-memory-map": reading(lambda: np.load("a.npy", mmap_mode="r"), save_npy),
    "from-web": reading(lambda: ct.open(URL), save_npy),
    "from-dask": reading(lambda: da.from_array(A, chunks=(6, 4))),
    # NumPy operands beside operators.
    "small-operands": computing(
        lambda: (lazy() * A[0] + A) @ B.T, (A * A[0] + A) @ B.T
    ),
    "small-first-operand": computing(lambda: A @ lazy(B).T, P),
    "large-operand": Case(
        lambda: [(lazy(np.ones(1024)) * large()).sum(1)],
        lambda: [large().sum(1)],
        panels=3,
    ),
    "large-factor": Case(
        lambda: [ct.matmul(large(), np.ones((1024, 2)))],
        lambda: [large() @ np.ones((1024, 2))],
    ),
    # Scalars around products. An even number of panels leaves only whole tiles.
    "doubled": computing(lambda: 2 * product(), 2 * P),
    "divided": computing(lambda: product() / 10, P / 10, panels=4),
    "divided-floor": computing(
        lambda: np.floor(product() / 4), np.floor(P / 4), panels=4
    ),
    "scaled-single": computing(
        lambda: 1000 * (lazy(A32) @ B32.T), 1000 * (A32 @ B32.T), panels=4
    ),
    "scaled-factor": computing(lambda: (lazy() * 3) @ B.T, 3 * P),
    "numpy-scalar": computing(lambda: product() + np.float32(0.5), P + 0.5),
    # Other programs.
    "softmax": computing(softmax, WEIGHTS, panels=1),
    "attention": computing(lambda: softmax() @ D, WEIGHTS @ D, panels=1),
    "triu": computing(lambda: np.triu(lazy(P), 1), np.triu(P, 1), panels=2),
    "triu-of-product": computing(lambda: np.triu(product()), np.triu(P)),
    "indexed": computing(
        lambda: lazy(P)[::-1, [0, 3, 4, 9]] + 1, P[::-1, [0, 3, 4, 9]] + 1, panels=2
    ),
    # Saved totals and intermediates.
    "sum": computing(lambda: (lazy(P) ** 2).sum(), (P**2).sum(), panels=1),
    "mean": computing(lambda: lazy(P).mean(1), P.mean(1), panels=1),
    "variance": computing(lambda: lazy(P).var(1), P.var(1), panels=1),
    "argmax": computing(lambda: lazy(P).argmax(1), P.argmax(1), panels=1),
    "scratch-early": computing(
        lambda: ct.matmul(product(), D, chunks=(6, 5)), P @ D, in_scratch=True
    ),
    "scratch-late": computing(
        lambda: ct.matmul(product(), D, chunks=(6, 5)),
        P @ D,
        panels=11,
        in_scratch=True,
    ),
}


def store(case):
    """Run or resume the job in the working directory, and count its points of work."""
    results = case.build()
    options = {"resume": True, **case.options}
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        if case.labelled:
            variables = {
                name: (("i", "j"), x, {"units": "m"})
                for name, x in zip("pq", results, strict=True)
            }
            dataset = xr.Dataset(variables, COORDINATES, {"title": "two"})
            contractile.xarray.store(dataset, case.labelled, **options)
        else:
            targets = [
                zarr.open_array(x, mode="r+") if x == "held.zarr" else x
                for x in case.targets
            ]
            ct.store(results, targets, **options)
    return int(points(call.args[2] for call in run.call_args_list))


def store_afresh(case):
    case.prepare()
    with intermediates_in_scratch() if case.in_scratch else nullcontext():
        return store(case)


class _Files(BaseHTTPRequestHandler):
    """Serves the working directory, with ranges and with headers that never change."""

    def do_HEAD(self):
        self._answer()

    def do_GET(self):
        self.wfile.write(self._answer())

    def _answer(self):
        path = Path(self.path.partition("?")[0].lstrip("/"))
        if not path.is_file():
            self.send_error(404)
            return b""
        data = path.read_bytes()
        size, tag = len(data), zlib.crc32(data)
        span = self.headers.get("Range", "").removeprefix("bytes=")
        self.send_response(206 if span else 200)
        if span:
            first, last = span.split("-")
            first, last = int(first), min(int(last or size), size - 1)
            data = data[first : last + 1]
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", f'"{tag}"')
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        return data

    def log_message(self, *_):
        pass


def _with_steady_inodes(stat):
    def steady(path, **keywords):
        found = stat(path, **keywords)
        if isinstance(path, int) or "/a.zarr/" not in (name := os.fsdecode(path)):
            return found
        _, (fields, extras) = found.__reduce__()
        inode = zlib.crc32(name.encode())
        return os.stat_result((fields[0], inode, *fields[2:]), extras)

    return steady


@contextmanager
def setting(name):
    """Work in the empty folder that every stored job ran in."""
    with ExitStack() as stack:
        fcntl.flock(stack.enter_context(open(f"{HOME}.lock", "a")), fcntl.LOCK_EX)
        shutil.rmtree(HOME, ignore_errors=True)
        HOME.mkdir(mode=0o700)
        stack.callback(shutil.rmtree, HOME)
        stack.enter_context(chdir(HOME))
        stack.enter_context(mock.patch("os.stat", _with_steady_inodes(os.stat)))
        if name == "from-web":
            server = ThreadingHTTPServer(("127.0.0.1", PORT), _Files)
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
        yield


def facts(name):
    """Give the points of work that the release needed, and the files' times."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        return json.loads(archive.read("facts.json"))[name]


def unpack(name, state):
    """Put back the files of a stopped or finished job, the inputs first."""
    files = facts(name)[state]
    with zipfile.ZipFile(ARCHIVE) as archive:
        for path in sorted(files, key=lambda path: not path.startswith("a.")):
            if files[path] is None:
                Path(path).mkdir(parents=True, exist_ok=True)
                continue
            content, modified, receipt = files[path]
            Path(path).write_bytes(archive.read(content))
            if receipt:
                try:
                    os.setxattr(path, RECEIPT, receipt.encode())
                except OSError:
                    Path(f".{path}.job").write_text(receipt)
            if ".partial/" not in path:
                os.utime(path, ns=(modified, modified))


def _snapshot(contents):
    """Describe the working directory. Equal files share one entry of ``contents``."""
    files = {}
    for path in sorted(Path().rglob("*")):
        files[str(path)] = None
        if path.is_file():
            has_receipt = RECEIPT in os.listxattr(path)
            files[str(path)] = (
                contents.setdefault(path.read_bytes(), str(len(contents))),
                path.stat().st_mtime_ns,
                os.getxattr(path, RECEIPT).decode() if has_receipt else None,
            )
    return files


def _stop(case):
    def lengths(sizes):
        # The summed label is cut into panels, but not into tiles.
        summed = 16 if 10 in sizes or 8 not in sizes else 8
        halves = tuple(-(-n // 2) for n in sizes)
        tile = tuple(n if n in (summed, 1024) else -(-n // 2) for n in sizes)
        return tile, halves, halves

    with (
        planning_with(lengths),
        dask.config.set(num_workers=1),
        failing_after(case.panels),
        intermediates_in_scratch() if case.in_scratch else nullcontext(),
        suppress(ZeroDivisionError),
    ):
        store(case)


def make_archive():
    contents, found = {}, {}
    for name, case in CASES.items():
        with setting(name):
            everything = store_afresh(case)
            finished = _snapshot(contents)
        with setting(name):
            case.prepare()
            _stop(case)
            stopped = _snapshot(contents)
            left = store(case)
        print(name, left, "of", everything)
        found[name] = {
            "all": everything,
            "left": left,
            "stopped": stopped,
            "finished": finished,
        }
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("facts.json", json.dumps(found))
        for data, name in contents.items():
            archive.writestr(name, data)


if __name__ == "__main__":
    make_archive()
