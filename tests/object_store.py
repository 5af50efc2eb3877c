"""An object store in this process, which costs far less than an S3 server.

It has the calls of fsspec's asynchronous clients, and notes each of them.
"""

import asyncio
import hashlib
import io
from contextlib import contextmanager

import fsspec
from fsspec.asyn import AsyncFileSystem


class Bucket:
    def __init__(self):
        self.objects, self.requests = {}, []
        self.before = lambda method, path: None
        """Is called for each request, and may raise."""
        self.held = None

    def ask(self, method, path):
        self.requests.append((method, path))
        self.before(method, path)

    @contextmanager
    def holding_reads(self, count, is_wanted):
        """Answer no wanted range until so many have been asked for at once."""
        waiting, together = [], asyncio.Event()

        async def held(path, start, stop):
            if start is not None and is_wanted(path, start, stop):
                waiting.append(path)
                if len(waiting) == count:
                    together.set()
                try:
                    await asyncio.wait_for(together.wait(), 20)
                except TimeoutError:
                    raise PermissionError("the requests come one by one") from None

        self.held = held
        yield
        self.held = None
        assert together.is_set()


class _Upload(io.BytesIO):
    def __init__(self, fs, path):
        super().__init__()
        self.commit = lambda: fs.pipe_file(path, self.data)
        self.discard = lambda: None

    def close(self):
        self.data = self.data if self.closed else self.getvalue()
        super().close()


class ObjectStore(AsyncFileSystem):
    protocol = "objects"
    bucket = None

    def _found(self, path):
        if (data := self.bucket.objects.get(path)) is None:
            raise FileNotFoundError(path)
        return data

    def _facts(self, path):
        data = self._found(path)
        etag = hashlib.sha1(data[:4096] + data[-4096:]).hexdigest()
        return {"name": path, "size": len(data), "type": "file", "etag": etag}

    def _beneath(self, path):
        return [x for x in list(self.bucket.objects) if x.startswith(f"{path}/")]

    async def _cat_file(self, path, start=None, end=None, **_):
        self.bucket.ask("GET", path := self._strip_protocol(path))
        if self.bucket.held is not None:
            await self.bucket.held(path, start, end)
        return self._found(path)[start:end]

    async def _pipe_file(self, path, value, **_):
        self.bucket.ask("PUT", path := self._strip_protocol(path))
        self.bucket.objects[path] = bytes(value)

    async def _rm_file(self, path, **_):
        self.bucket.ask("DELETE", path)
        self.bucket.objects.pop(path, None)

    async def _info(self, path, **_):
        self.bucket.ask("HEAD", path := self._strip_protocol(path))
        if path not in self.bucket.objects and self._beneath(path):
            return {"name": path, "size": 0, "type": "directory"}
        return self._facts(path)

    async def _find(self, path, detail=False, **_):
        self.bucket.ask("LIST", path := self._strip_protocol(path))
        names = self._beneath(path) or [path] * (path in self.bucket.objects)
        return {x: self._facts(x) for x in names} if detail else names

    async def _ls(self, path, detail=False, **_):
        self.bucket.ask("LIST", path := self._strip_protocol(path))
        names = {x[len(path) + 1 :].partition("/")[0] for x in self._beneath(path)}
        assert not detail
        return [f"{path}/{name}" for name in names]

    def _open(self, path, mode="rb", **_):
        return _Upload(self, path) if "w" in mode else io.BytesIO(self._found(path))


@contextmanager
def object_store():
    """Serve an empty bucket at ``objects://``."""
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    ObjectStore.bucket = Bucket()
    yield ObjectStore.bucket
