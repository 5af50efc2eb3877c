"""Replacing an output deletes nothing else, mixes nothing, and opens it to no one."""

import fcntl
import json
import os
import stat
import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from strategies import assert_same
from test_resuming import interrupted

import contractile as ct
import contractile.xarray
from contractile.storage import Scratch
from contractile.storage.outputs import file_output, group_metadata

A, B = (np.arange(n * 17.0).reshape(n, 17) % 7 - 3 for n in (23, 11))
NEW, OLD = A @ B.T, np.full((23, 11), 99.0)
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def product(first=A):
    return ct.einsum("ik,jk->ij", first, B, chunks=5)


def computed_by_dask():
    return product(da.from_array(A).map_blocks(np.copy))


def store(values, target, **options):
    """A target that is the name ``labelled.zarr`` gets a whole group."""
    if target == "labelled.zarr":
        contractile.xarray.store(xr.DataArray(values, name="v"), target, **options)
    else:
        ct.store(values, target, **options)


def read(target):
    names = {"o.nc": "o.nc:result", "labelled.zarr": "labelled.zarr/v"}
    return ct.compute(ct.open(names.get(target, target)))


def everything(path):
    return [Path(path), *Path(path).rglob("*")]


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def set_modes(path, file_mode, folder_mode):
    for each in everything(path):
        each.chmod(folder_mode if each.is_dir() else file_mode)


def modes(path):
    return {(x.is_dir(), mode(x)) for x in everything(path)}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("target", "theirs"),
    [
        ("o.zarr", "o.zarr/notes.txt"),
        ("o.zarr", "o.zarr/c/0/notes.txt"),
        ("o.zarr", "o.zarr/inner.zarr/zarr.json"),
        ("g.zarr/v", "g.zarr/v/notes.txt"),
        ("labelled.zarr", "labelled.zarr/v/notes.txt"),
        ("labelled.zarr", "labelled.zarr/notes.txt"),
    ],
)
def test_a_folder_with_files_of_the_users_is_not_replaced(target, theirs, resume):
    store(OLD, target)
    Path(theirs).parent.mkdir(exist_ok=True)
    Path(theirs).write_text("mine")
    with pytest.raises(FileExistsError, match=Path(theirs).name):
        store(product(), target, overwrite=True, resume=resume)
    assert Path(theirs).read_text() == "mine"
    assert_same(read(target), OLD)


def test_a_file_of_the_users_does_not_hide_that_a_job_has_finished():
    ct.store(product(), "o.zarr")
    Path("o.zarr/notes.txt").write_text("mine")
    ct.store(product(), "o.zarr", resume=True)
    assert Path("o.zarr/notes.txt").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"chunk_key_encoding": {"name": "default", "separator": "."}},
        {"shards": (10, 10)},
    ],
)
def test_an_array_that_zarr_wrote_is_replaced(options):
    zarr.create_array("o.zarr", data=OLD, chunks=(5, 5), **options)
    Path("o.zarr/.DS_Store").touch()
    ct.store(product(), "o.zarr", overwrite=True)
    assert_same(read("o.zarr"), NEW)


def test_a_folder_of_the_users_that_is_named_like_staging_keeps_its_files():
    theirs = [Path("o.npy.partial", x) for x in ("attempt-1/log", "data/x", "notes")]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    for _ in range(2):
        ct.store(product(), "o.npy", overwrite=True)
    assert [x.read_text() for x in theirs] == ["mine"] * 3


def test_other_names_of_the_old_output_keep_their_values():
    np.save("kept.npy", OLD)
    os.link("kept.npy", "o.npy")
    ct.store(OLD, "kept.zarr")
    ct.store(OLD, "g.zarr/other")
    os.symlink(os.path.abspath("kept.zarr"), "g.zarr/v")
    ct.store([product(), product()], ["o.npy", "g.zarr/v"], overwrite=True)
    for target in ("o.npy", "g.zarr/v"):
        assert_same(read(target), NEW)
    for target in ("kept.npy", "kept.zarr"):
        assert_same(read(target), OLD)


def test_a_symbolic_link_leads_to_the_file_that_is_added_to():
    ct.store(OLD, "real.nc:a")
    os.symlink("real.nc", "link.nc")
    ct.store(product(), "link.nc:c", overwrite=True)
    assert os.path.islink("link.nc")
    assert_same(read("real.nc:a"), OLD)
    assert_same(read("real.nc:c"), NEW)


TARGETS = ["o.npy", "o.nc", "o.nc:v", "o.zarr", "g.zarr/v", "labelled.zarr"]


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "staging_mode"),
    [
        (0o600, 0o700, 0o700),
        (0o640, 0o750, 0o750),
        (0o400, 0o755, 0o700),
        (0o664, 0o775, 0o755),
    ],
    ids=oct,
)
@pytest.mark.parametrize("target", TARGETS)
def test_the_mode_is_kept(target, file_mode, folder_mode, staging_mode):
    path = target.partition(":")[0]
    top = path.partition("/")[0]
    store(OLD, target)
    set_modes(top, file_mode, folder_mode)
    before = modes(top)
    if target != "labelled.zarr":
        interrupted(product, target, overwrite=True)
        assert mode(f"{path}.partial") == staging_mode
    store(product(), target, overwrite=True, resume=True)
    assert_same(read(target), NEW)
    assert modes(top) == before


def test_the_staging_of_a_jobs_other_outputs_is_closed_too():
    ct.store(OLD, "private.npy")
    os.chmod("private.npy", 0o600)
    targets = ["new.npy", "private.npy"]
    interrupted(lambda: [product(), product() + 1], targets, overwrite=True)
    assert mode("new.npy.partial") == 0o700
    ct.store([product(), product() + 1], targets, overwrite=True, resume=True)
    assert [mode(x) for x in targets] == [0o644, 0o600]


def test_a_new_output_has_the_usual_mode():
    ct.store([product(), product()], ["o.npy", "o.zarr"])
    assert modes("o.npy") | modes("o.zarr") == {(False, 0o644), (True, 0o755)}


def test_an_existing_array_keeps_its_mode():
    ct.store(product(A + 1), "o.zarr")
    set_modes("o.zarr", 0o600, 0o700)
    interrupted(product, zarr.open_array("o.zarr"))
    assert mode("o.zarr.partial") == 0o700
    ct.store(product(), zarr.open_array("o.zarr"), resume=True)
    assert modes("o.zarr") == {(False, 0o600), (True, 0o700)}


def test_a_side_file_is_no_more_open_than_its_output(monkeypatch):
    monkeypatch.setattr(file_output, "write_attribute", lambda *_: False)
    ct.store(OLD, "o.npy")
    os.chmod("o.npy", 0o600)
    ct.store(product(), "o.npy", overwrite=True)
    assert mode(".o.npy.job") == 0o600


def other_group():
    groups = {*os.getgroups(), *([4321] if os.geteuid() == 0 else [])}
    return min(groups - {os.getegid()}, default=None) or pytest.skip("needs two groups")


@pytest.mark.parametrize("target", ["o.npy", "o.zarr"])
@pytest.mark.parametrize("may_change", [True, False])
def test_the_group_is_kept_or_else_shut_out(target, may_change, monkeypatch):
    def refuse(*_):
        raise PermissionError

    group = other_group()
    ct.store(OLD, target)
    set_modes(target, 0o640, 0o750)
    for path in everything(target):
        os.chown(path, -1, group)
    if not may_change:
        monkeypatch.setattr(os, "chown", refuse)
    interrupted(product, target, overwrite=True)
    found = [os.stat(f"{target}.partial")]
    ct.store(product(), target, resume=True)
    for each in (*found, *map(os.stat, everything(target))):
        assert (each.st_gid == group) == may_change
        assert bool(each.st_mode & stat.S_IRGRP) == may_change


def test_an_access_control_list_is_kept():
    # The owner may write and one more user may read, but the file's group may not.
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *x) for x in entries)
    np.save("o.npy", OLD)
    try:
        os.setxattr("o.npy", ACL, acl)
    except (OSError, AttributeError):
        pytest.skip("the file system has no access control lists")
    interrupted(product, "o.npy", overwrite=True)
    assert mode("o.npy.partial") == 0o700
    ct.store(product(), "o.npy", resume=True)
    assert os.getxattr("o.npy", ACL) == acl


def test_scratch_storage_is_private_and_not_taken_from_others():
    os.mkdir("shared")
    os.chmod("shared", 0o1777)
    scratch = Scratch("shared", "0" * 16)
    scratch.array("key", (2,), "f8", False)
    assert mode(scratch.folder.path) == 0o700
    os.chmod(scratch.folder.path, 0o777)
    with pytest.raises(PermissionError, match="another user can write"):
        scratch.array("key", (2,), "f8", False)


def test_jobs_take_turns_at_a_group_where_a_folders_lock_is_local(monkeypatch):
    """As between two hosts on NFS, where only the lock of a writable file is shared."""
    flock, save = fcntl.flock, group_metadata._save
    inside, overlaps = threading.Semaphore(), []

    def as_on_nfs(file, operation):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            flock(file, operation)

    def slowly(*arguments):
        overlaps.append(not (is_alone := inside.acquire(blocking=False)))
        threading.Event().wait(0.05)
        save(*arguments)
        if is_alone:
            inside.release()

    ct.store(OLD, "g.zarr/first")
    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    monkeypatch.setattr(group_metadata, "_save", slowly)
    jobs = [threading.Thread(target=ct.store, args=(A, f"g.zarr/{x}")) for x in "uvw"]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert overlaps and not any(overlaps)
    metadata = json.loads(Path("g.zarr/zarr.json").read_text())
    assert set(metadata["consolidated_metadata"]["metadata"]) == {"first", *"uvw"}
    assert set(os.listdir("g.zarr")) == {"zarr.json", "first", *"uvw"}


@contextmanager
def without_the_right_to_delete(monkeypatch, single=True):
    """The server answers as S3 does: 403 for one object, and 200 for a list of them."""
    from moto.s3.responses import S3Response

    def each_denied(*_):
        error = "<Error><Key>x</Key><Code>AccessDenied</Code></Error>"
        return 200, {}, f"<DeleteResult>{error}</DeleteResult>"

    def denied(*_):
        return 403, {}, "<Error><Code>AccessDenied</Code><Message/></Error>"

    with monkeypatch.context() as patch:
        patch.setattr(S3Response, "_bucket_response_delete_keys", each_denied)
        if single:
            patch.setattr(S3Response, "_key_response_delete", denied)
        yield


@pytest.mark.parametrize(
    ("name", "build", "single"),
    [
        ("o.zarr", product, True),
        ("o.zarr", product, False),
        ("o.zarr", computed_by_dask, True),
        ("g.zarr/v", product, True),
        ("g.zarr/v", product, False),
        ("existing.zarr", product, True),
    ],
)
def test_overwriting_needs_the_right_to_delete(
    name, build, single, s3_bucket, tmp_path, monkeypatch
):
    url = f"{s3_bucket}/{tmp_path.name}/{name}"
    ct.store(OLD, url)
    target = zarr.open_array(url) if name == "existing.zarr" else url
    with (
        without_the_right_to_delete(monkeypatch, single),
        pytest.raises(PermissionError, match="refuses to delete"),
    ):
        ct.store(build(), target, overwrite=True)
    assert_same(read(url), OLD)
    if name == "g.zarr/v":
        assert "v" in xr.open_zarr(url.removesuffix("/v"), consolidated=True)
    ct.store(build(), target, overwrite=True)
    assert_same(read(url), NEW)


def test_a_new_output_needs_no_right_to_delete(s3_bucket, monkeypatch):
    url = f"{s3_bucket}/write-only/o.zarr"
    with without_the_right_to_delete(monkeypatch):
        for _ in range(2):
            ct.store(product(), url, resume=True)
        with pytest.raises(PermissionError, match="refuses to delete"):
            ct.store(OLD, url, overwrite=True)
    assert_same(read(url), NEW)


def test_objects_of_the_users_are_not_replaced(s3_bucket):
    import fsspec

    url, store = f"{s3_bucket}/theirs/o.zarr", fsspec.filesystem("s3")
    store.pipe_file(f"{url}/c/notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="c/notes.txt"):
        ct.store(OLD, url)
    assert store.cat_file(f"{url}/c/notes.txt") == b"mine"
