"""A real S3 server on loopback, for tests of object stores."""

import logging
import os

import pytest

BUCKET = "contractile-tests"


@pytest.fixture(scope="session")
def s3_bucket():
    """The URL of a bucket that all tests share, so each needs a prefix of its own.

    The settings are in the environment: processes started later reach it too.
    """
    moto = pytest.importorskip("moto.server")
    s3fs = pytest.importorskip("s3fs")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = moto.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    try:
        with pytest.MonkeyPatch.context() as patch:
            # A developer's own account or proxy must never get a request.
            for name in list(os.environ):
                if name.startswith(("AWS_", "FSSPEC_S3")):
                    patch.delenv(name)
            for name in ("no_proxy", "NO_PROXY"):
                patch.setenv(name, "127.0.0.1", prepend=",")
            for name, value in settings.items():
                patch.setenv(name, value)
            s3fs.S3FileSystem.clear_instance_cache()
            s3fs.S3FileSystem().mkdir(BUCKET)
            yield f"s3://{BUCKET}"
    finally:
        _close_zarrs_clients(s3fs)
        s3fs.S3FileSystem.clear_instance_cache()
        server.stop()


def _close_zarrs_clients(s3fs):
    """Zarr never closes the client of a URL that a test has opened with it."""
    from zarr.core.sync import sync

    for fs in list(s3fs.S3FileSystem._cache.values()):
        if fs.asynchronous and fs._s3 is not None:
            sync(fs._s3creator.__aexit__(None, None, None))
