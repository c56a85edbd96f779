"""A hub on loopback with one repository, which can fail in ways that the real one will not."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "owner/tiny"


@dataclass
class Hub:
    files: dict[str, bytes] = field(default_factory=dict)
    repository: str = REPOSITORY
    commit: str = "a" * 40
    cut_at: int | None = None  # hang up at this offset of any file
    cut_every: int | None = None  # hang up after this many bytes of any transfer
    refusals: dict[int, tuple[int, dict]] = field(default_factory=dict)  # by a request's number
    honours_ranges: bool = True
    corrupts: bool = False
    paths: list[str] = field(default_factory=list)
    transfers: list[tuple[str, int]] = field(default_factory=list)  # each file and first offset
    pauses: list[float] = field(default_factory=list)  # that the client would have slept for
    url: str = ""


@contextmanager
def serving_hub() -> Iterator[Hub]:
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            hub.paths.append(self.path)
            name = self.path.split("/", 5)[-1]
            files = f"/{hub.repository}/resolve/{hub.commit}/"
            if refusal := hub.refusals.get(len(hub.paths) - 1):
                self.reply(refusal[0], b"", refusal[1])
            elif self.path.startswith(f"/api/models/{hub.repository}"):
                siblings = [{"rfilename": file} for file in hub.files]
                listing = {"id": hub.repository, "sha": hub.commit, "siblings": siblings}
                self.reply(200, json.dumps(listing).encode())
            elif self.path.startswith(files) and name in hub.files:
                self.send_file(name, hub.files[name])
            else:
                self.reply(404, b"")

        do_HEAD = do_GET

        def send_file(self, name, data):
            asked = self.headers.get("Range") if hub.honours_ranges else None
            start = int(asked.removeprefix("bytes=").rstrip("-")) if asked else 0
            if self.command == "GET":
                hub.transfers.append((name, start))
            tags = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": hub.commit}
            data = data[::-1] if hub.corrupts else data
            sent = hub.cut_every if hub.cut_at is None else max(0, hub.cut_at - start)
            self.reply(206 if asked else 200, data[start:], tags, sent)

        def reply(self, status, body, headers=None, sent=None):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:sent])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            server.shutdown()
