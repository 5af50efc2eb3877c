"""Files written by each format's own library, and checks of sources and outputs."""

import os
import pickle
import uuid
from contextlib import contextmanager

import dask
import fsspec
import h5py
import netCDF4
import numcodecs
import numpy as np
import safetensors.numpy
import zarr
from forcing import planning_with

from contractile.storage import Output, extent, open_source, slices
from contractile.storage.regions import cut, whole

JOB = {"contraction": "ik,kj->ij", "input 0": "first"}


def sample(shape=(7, 10, 9), dtype="f8", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    values = np.asarray(rng.uniform(1, 120, shape))
    if dtype.kind == "c":
        values = np.asarray(values + 1j * rng.random(shape))
    return values.astype(dtype)


def sides(values, side):
    return (side,) * values.ndim


def _npy(path, values):
    with open(path, "wb") as file:  # Given a name, NumPy would add a suffix to .NPY.
        np.save(file, values)


def _npz(save):
    def write(path, values):
        with open(path, "wb") as file:
            save(file, before=np.arange(5), x=values, after=np.ones(3))

    return write


def _zarr(version, inner=None, sharded=False, **options):
    def write(path, values):
        zarr.create_array(
            zarr.storage.LocalStore(path),  # Zarr would take "#" for part of a URL.
            name=inner,
            shape=values.shape,
            dtype=values.dtype,
            chunks=sides(values, 4),
            shards=sides(values, 8) if sharded and values.ndim else None,
            zarr_format=version,
            overwrite=True,
            **options,
        )[...] = values

    return write


def _hdf5(chunked=False, userblock=None, **options):
    def write(path, values):
        storage = {}
        if chunked and values.ndim and values.size:
            storage = {"chunks": tuple(min(4, n) for n in values.shape), **options}
        with h5py.File(path, "w", userblock_size=userblock) as file:
            file["before"] = np.arange(5)
            file.create_dataset("group/x", data=values, **storage)

    return write


def _netcdf(**options):
    def write(path, values):
        with netCDF4.Dataset(path, "w") as file:
            names = [f"axis{axis}" for axis in range(values.ndim)]
            for name, length in zip(names, values.shape, strict=True):
                file.createDimension(name, length)
            file.createVariable("x", values.dtype, names, **options)[...] = values

    return write


def _safetensors(path, values):
    tensors = {"before": np.arange(5), "fc.x": values}
    safetensors.numpy.save_file(tensors, path, metadata={"format": "np"})


FORMATS = {
    "npy": (".npy", "", _npy),
    "npy-fortran": (".npy", "", lambda p, v: _npy(p, np.array(v, order="F"))),
    "npz": (".npz", ":x", _npz(np.savez)),
    "npz-compressed": (".npz", ":x", _npz(np.savez_compressed)),
    "zarr2": (".zarr", "", _zarr(2)),
    "zarr2-fortran": (".zarr", "", _zarr(2, order="F")),
    "zarr2-group": (".zarr", "/group/x", _zarr(2, "group/x")),
    "zarr2-blosc": (".zarr", "", _zarr(2, compressors=numcodecs.Blosc())),
    "zarr2-filtered": (
        ".zarr",
        "",
        _zarr(2, filters=numcodecs.Shuffle(8), compressors=numcodecs.Blosc()),
    ),
    "zarr2-plain-fortran": (".zarr", "", _zarr(2, order="F", compressors=None)),
    "zarr3": (".zarr", "", _zarr(3)),
    "zarr3-plain": (".zarr", "", _zarr(3, compressors=None)),
    "zarr3-blosc": (".zarr", "", _zarr(3, compressors=zarr.codecs.BloscCodec())),
    "zarr3-gzip": (".zarr", "", _zarr(3, compressors=zarr.codecs.GzipCodec())),
    "zarr3-big-endian": (
        ".zarr",
        "",
        _zarr(3, serializer=zarr.codecs.BytesCodec(endian="big")),
    ),
    "zarr3-group": (".zarr", "/group/x", _zarr(3, "group/x")),
    "zarr3-shards": (".zarr", "", _zarr(3, sharded=True)),
    "hdf5": (".h5", ":/group/x", _hdf5()),
    "hdf5-userblock": (".h5", ":/group/x", _hdf5(userblock=512)),
    "hdf5-chunked": (".h5", ":/group/x", _hdf5(True)),
    "hdf5-gzip": (".h5", ":group/x", _hdf5(True, compression="gzip", shuffle=True)),
    "netcdf": (".nc", ":x", _netcdf()),
    "netcdf-zlib": (".nc", ":x", _netcdf(compression="zlib")),
    "safetensors": (".safetensors", ":fc.x", _safetensors),
}
"""For each: the suffix, what names the array after it, and the writer."""
ONE_OF_EACH = ["npy", "npz", "zarr3-group", "hdf5", "netcdf-zlib", "safetensors"]


def save(kind, stem, values, upper=False):
    """Write ``values``; return the file's path and the text that opens the array."""
    suffix, name, write = FORMATS[kind]
    path = f"{stem}{suffix.upper() if upper else suffix}"
    write(path, values)
    return path, path + name


def upload(path, folder):
    url = f"{folder}/{os.path.basename(path)}"
    fsspec.filesystem("s3").put(path, url, recursive=os.path.isdir(path))
    return url


def fresh(bucket):
    """A folder in the bucket that no other test uses."""
    return f"{bucket}/{uuid.uuid4().hex}"


def copied(thing):
    """As a worker process gets it."""
    return pickle.loads(pickle.dumps(thing))


def read(source, region=None):
    region = whole(source.shape) if region is None else region
    out = np.full(extent(region), 123, source.dtype)
    source.read(region, out)
    return out


def load(path):
    return read(open_source(path))


def random_region(rng, shape):
    edges = [rng.choice(n + 1, 2, replace=n == 0) for n in shape]
    return tuple((int(min(pair)), int(max(pair))) for pair in edges)


def assert_same(actual, expected):
    native = expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(actual, expected.astype(native), strict=True)


def assert_reads(source, expected, regions=6):
    """The whole and random regions, into C-ordered, F-ordered and strided arrays."""
    assert_same(read(source), expected)
    rng = np.random.default_rng(1)
    for turn in range(regions):
        region = random_region(rng, expected.shape)
        out = np.full(extent(region), 123, source.dtype, order="CFC"[turn % 3])
        if turn % 3 == 2:
            out = np.full((*extent(region), 2), 123, source.dtype)[..., 0]
        source.read(region, out)
        assert_same(out, expected[(*slices(region), ...)])


@contextmanager
def in_tiles_of_four():
    """Jobs run one task at a time, in tiles of four along every label longer than 6."""

    def lengths(sizes):
        return [tuple(4 if n > 6 else n for n in sizes)] * 3

    with planning_with(lengths), dask.config.set(num_workers=1):
        yield


def output_for(target, values, *, overwrite=False, resume=False, **options):
    return Output(
        target,
        values.shape,
        values.dtype,
        overwrite=overwrite,
        resume=resume,
        **options,
    )


def start(target, values, job=JOB, **options):
    output = output_for(target, values, **{"chunks": sides(values, 4), **options})
    output.open(job)
    return output


def write_tiles(output, values, regions):
    for region in regions:
        copied(output.target).write(region, values[(*slices(region), ...)])
        copied(output.journal).mark([region])


def tiles(values):
    return list(cut(whole(values.shape), sides(values, 4)))


def finish(output, values):
    """Write what the journal lacks, and publish. Returns the tiles written."""
    done = output.journal.finished()
    left = [tile for tile in tiles(values) if tile not in done]
    write_tiles(output, values, left)
    if output.assemble is not None:
        copied(output.assemble)()
    output.commit()
    return left


def stopped(target, values, count=2, **options):
    """A job that wrote ``count`` tiles and was stopped."""
    output = start(target, values, **options)
    write_tiles(output, values, tiles(values)[:count])
    output.close()
    return output
