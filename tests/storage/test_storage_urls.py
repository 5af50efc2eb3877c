"""URLs: their secrets stay out of sight, and a server's failure keeps its status."""

import logging
import pickle
import traceback
import zipfile

import fsspec
import numpy as np
import pytest
import s3fs
from storage_support import FORMATS, fresh, load, sample, save, upload
from web_fixture import serving

import contractile as ct
from contractile.cli.info import show
from contractile.storage import open_source
from contractile.storage.places import place
from contractile.storage.urls import redacted, redacted_url

VALUES = sample((6, 5))
PASSWORD, SIGNATURE = "hunter2", "c2lnbmVk"


@pytest.fixture
def site(tmp_path):
    with serving(tmp_path) as site:
        yield site


def signed(site, name, chain=""):
    return f"{chain}http://me:{PASSWORD}@{site.host}/{name}?X-Amz-Signature={SIGNATURE}"


def assert_no_secret(*texts):
    for text in texts:
        assert PASSWORD not in text
        assert SIGNATURE not in text


def assert_error_has_no_secret(error):
    assert_no_secret("".join(traceback.format_exception(error)))
    while error is not None:
        assert_no_secret(str(error), repr(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://TOKEN@h/a.npy", "https://h/a.npy"),
        ("https://me:p@ss@h:80/a.npy", "https://h:80/a.npy"),
        ("https://me:p/s?s@h/a.npy", "https://h/a.npy"),
        ("https://h:80/@me/a.npy", "https://h:80/@me/a.npy"),
        ("sftp://me:PW@h/p?.npy", "sftp://me@h/p?.npy"),
        ("abfs://box@account/a.npy?sv=1&se=T:1&sp=r&sig=S", "abfs://box@account/a.npy"),
        ("https://h/a?X-Goog-Credential=C&X-Goog-Signature=S", "https://h/a"),
        ("https://h/a?GoogleAccessId=I&Expires=1&Signature=S", "https://h/a"),
        (
            "https://h/a?id=1&access_token=T&download=true",
            "https://h/a?id=1&download=true",
        ),
        ("https://h/a?token=T&api_key=K#access_token=T", "https://h/a"),
        ("zip://a.npy::https://u:PW@h/b.zip?sig=S", "zip://a.npy::https://h/b.zip"),
        ("simplecache::https://u:PW@h/a.npy", "simplecache::https://h/a.npy"),
        ("https://u:PW@h/a b.npy?sig=S", "https://h/a b.npy"),
        ("data/me:x@y/a?b=c.npy", "data/me:x@y/a?b=c.npy"),
    ],
)
def test_credentials_are_left_out(url, shown):
    assert redacted_url(url) == shown
    assert redacted(f"no file '{url}': gone") == f"no file '{shown}': gone"


@pytest.mark.parametrize("query", ["k={}", "key={}", "{}", "{}==", "se={}", "a=1&b={}"])
def test_an_unknown_field_is_hidden_and_still_tells_urls_apart(query):
    one, two = (redacted_url("http://h/a?" + query.format(x)) for x in (PASSWORD, "b"))
    assert_no_secret(one)
    assert one != two
    assert redacted_url(one) == one


@pytest.mark.parametrize(
    ("kind", "chain"),
    [(x, "") for x in ("npy", "npz", "hdf5-gzip", "netcdf", "safetensors", "zarr3")]
    + [("npy", "simplecache::")],
)
def test_nothing_shows_a_secret(kind, chain, site, tmp_path, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    site.status_for = lambda x: (
        None if x.password == PASSWORD and SIGNATURE in x.path else 403
    )
    save(kind, tmp_path / "a", VALUES)
    suffix, name, _ = FORMATS[kind]
    url = signed(site, f"a{suffix}{name}", chain)
    x = ct.open([url, url], stack=True).sum(0)
    np.testing.assert_allclose(ct.compute(x), 2 * VALUES)
    plan, source = ct.explain(x), open_source(url)
    show([url, signed(site, f"a{suffix}", chain)])
    assert f"{site.host}/a{suffix}" in str(source)
    assert_no_secret(
        str(plan), repr(plan), plan._repr_html_(), x._repr_html_(), repr(x)
    )
    assert_no_secret(repr(dict(x.dask)), repr(vars(source)), repr(source.locations()))
    assert_no_secret(caplog.text, *capsys.readouterr())


@pytest.mark.parametrize("chain", ["", "simplecache::", "zip://a.npy::"])
@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.parametrize("name", ["a.npy", "a.h5:x", "a.zarr", "blob"])
def test_a_failure_at_opening_has_its_status(name, status, chain, site):
    site.status_for = lambda _: status
    with pytest.raises(OSError, match=f"answered {status}") as caught:
        ct.open(signed(site, name, chain))
    assert not isinstance(caught.value, FileNotFoundError)
    assert_error_has_no_secret(caught.value)


@pytest.mark.parametrize("status", [403, 404, 503])
@pytest.mark.parametrize("kind", ["npy", "hdf5-gzip"])
def test_only_404_means_that_an_opened_file_has_gone(kind, status, site, tmp_path):
    save(kind, tmp_path / "a", VALUES)
    source = open_source(signed(site, "a" + "".join(FORMATS[kind][:2])))
    site.status_for = lambda _: status
    for step in (source.check, source.fingerprint):
        with pytest.raises(OSError, match=f"answered {status}") as caught:
            step()
        assert isinstance(caught.value, FileNotFoundError) == (status == 404)
        assert_error_has_no_secret(caught.value)


def test_other_errors_show_no_secret(site, tmp_path, capsys):
    (tmp_path / "bad.npy").write_bytes(b"not an array")
    save("npz", tmp_path / "a", VALUES)
    urls = [
        signed(site, x) for x in ("bad.npy", "no.npy", "a.npz", "a.npz:no", "*.npy")
    ]
    urls += [
        signed(site, "no.zip", "zip://*.npy::"),
        signed(site, "a.npz", "zip://no.npy::"),
        f"http://me:{PASSWORD}/x@{site.host}/a.npy",
        f"s3://me:{PASSWORD}@bucket/a.npy",
        f"nonesuch://me:{PASSWORD}@host/a.npy",
        f"memory://me:{PASSWORD}@host/*.npy",
    ]
    for url in urls:
        with pytest.raises((OSError, ValueError)) as caught:
            ct.open(url)
        assert_error_has_no_secret(caught.value)
    with pytest.raises(ValueError, match="no array can be read") as caught:
        show(urls)
    assert_no_secret(str(caught.value), *capsys.readouterr())


def test_urls_that_select_other_data_are_other_operands(site, tmp_path):
    np.save(tmp_path / "a1.npy", VALUES)
    np.save(tmp_path / "a2.npy", 3 * VALUES)
    one, two = (ct.open(f"http://{site.host}/a.npy?id={n}&sig=S") for n in (1, 2))
    np.testing.assert_allclose(ct.compute(two - one), 2 * VALUES)


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_a_query_is_sent_as_given(chain, site, tmp_path):
    np.save(tmp_path / "a b.npy", VALUES)
    query = "?X-Amz-Credential=a%2Fb%3d+%7E&sig=x/y"
    np.testing.assert_equal(load(f"{chain}http://{site.host}/a%20b.npy{query}"), VALUES)
    assert set(site.requests) == {f"/a%20b.npy{query}"}


def test_a_server_that_answers_403_for_what_it_lacks_and_for_head(site, tmp_path):
    site.missing, site.status_for = 403, lambda x: 403 * (x.command == "HEAD")
    save("npz", tmp_path / "a", VALUES)
    (tmp_path / "blob").write_bytes((tmp_path / "a.npz").read_bytes())
    for name in ("a.npz:x", "blob:x"):
        np.testing.assert_equal(load(signed(site, name)), VALUES)


@pytest.mark.parametrize("kind", ["npy", "npz", "hdf5"])
def test_an_object_that_may_be_read_but_not_listed(
    kind, s3_bucket, tmp_path, monkeypatch
):
    url = upload(save(kind, tmp_path / "a", VALUES)[0], fresh(s3_bucket))
    url += FORMATS[kind][1]
    with_listing = open_source(url).fingerprint()
    call = s3fs.S3FileSystem._call_s3

    async def refuse(*args, **options):
        raise PermissionError("Access Denied")

    async def without_listing(self, method, *args, **options):
        if method.startswith("list"):
            await refuse()
        try:
            return await call(self, method, *args, **options)
        except FileNotFoundError:  # S3 does not tell such a user what it lacks.
            await refuse()

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", without_listing)
    monkeypatch.setattr(s3fs.S3FileSystem, "_lsdir", refuse)
    ct.store(ct.open(url).sum(0), tmp_path / "out.npy", resume=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), VALUES.sum(0))
    assert open_source(url).fingerprint() == with_listing


def test_a_cache_over_a_store_is_not_a_local_file(s3_bucket, tmp_path, monkeypatch):
    url = upload(save("npy", tmp_path / "a", VALUES)[0], fresh(s3_bucket))
    monkeypatch.chdir(tmp_path)
    (twin := tmp_path / url.removeprefix("s3://")).parent.mkdir(parents=True)
    np.save(twin, -VALUES)
    monkeypatch.setitem(fsspec.config.conf, "filecache", {"cache_storage": "cache"})
    np.testing.assert_equal(load(f"filecache::{url}"), VALUES)
    assert str(pickle.loads(pickle.dumps(place(f"filecache::{url}")))) == url


def test_members_of_an_archive(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("b.zip", "w") as archive:
        for n in (1, 2):
            archive.write(save("npy", f"p{n}", n * VALUES)[0])
        archive.write(save("npz", "a", VALUES)[0])
    for beneath in ("b.zip", signed(site, "b.zip")):
        joined = ct.compute(ct.open(f"zip://p*.npy::{beneath}", stack=True))
        np.testing.assert_equal(joined, [VALUES, 2 * VALUES])
        for text in (f"zip://a.npz:x::{beneath}", f"zip://a.npz::{beneath}:x"):
            np.testing.assert_equal(load(text), VALUES)
    assert str(place("zip://p1.npy::b.zip")) == f"zip://p1.npy::{tmp_path}/b.zip"


def test_a_failure_of_an_object_store_has_its_status(s3_bucket, site, monkeypatch):
    site.status_for = lambda _: 403
    options = {"endpoint_url": f"http://{site.host}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    with pytest.raises(PermissionError, match="answered 403"):
        ct.open("s3://bucket/a.npy")
