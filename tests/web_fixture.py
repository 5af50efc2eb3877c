"""A web server on loopback that serves a folder, and that a test can make fail."""

import base64
import contextlib
import functools
import http.server
import re
import sys
import threading
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append(self.path)
        site.ranges.append((self.path, self.headers["Range"]))
        if status := site.status_for(self):
            return self.send_error(status)
        path = Path(self.translate_path(self.path))
        if chosen := parse_qs(urlsplit(self.path).query).get("id"):
            path = path.with_stem(path.stem + chosen[0])
        if not path.is_file():
            return self.send_error(site.missing)
        data = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        self.send_response(206 if wanted else 200)
        if wanted:
            start = int(wanted[1]) if wanted[1] else len(data) - int(wanted[2])
            stop = int(wanted[2]) + 1 if wanted[1] and wanted[2] else len(data)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            data = data[start:stop]
        self.send_header("Content-Length", len(data))
        if site.etag is not None:
            self.send_header("ETag", site.etag(path))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[: len(data) // 2] if site.cuts(self) else data)

    do_HEAD = do_GET

    @property
    def password(self):
        given = (self.headers["Authorization"] or "").removeprefix("Basic ")
        return base64.b64decode(given).decode().partition(":")[2]

    def log_message(self, *args):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256  # A client that is kept out tries again only after 1 s.

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # as from a cancelled read
            super().handle_error(request, client_address)


@contextlib.contextmanager
def serving(folder):
    """Yield the server. ``a.npy?id=1`` gives the file ``a1.npy``.

    Its ``status_for`` gives the status with which a request fails, if any, ``missing``
    is the status for a file that it lacks, and ``requests`` lists what was asked for.
    ``ranges`` pairs those with their ranges. ``cuts`` says whether to send half a body.
    """
    handler = functools.partial(Handler, directory=folder)
    with Server(("127.0.0.1", 0), handler) as site:
        site.host = f"127.0.0.1:{site.server_port}"
        site.requests, site.missing = [], 404
        site.ranges, site.cuts = [], lambda request: False
        site.status_for = lambda request: None
        site.etag = lambda path: path.stat().st_mtime_ns
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        try:
            yield site
        finally:
            site.shutdown()
