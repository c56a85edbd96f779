"""Two pages in Chromium use a real daemon, which lists one: `python -m tests.system.pages`.

It needs Debian's chromium.
"""

import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.apis import APIS, Ask
from tests.support.daemons import Daemon
from tests.support.http_clients import CHAT, metric, user

HELLO = Ask(user("Hello"), max_tokens=4, stream=True)
# The path, the body, and the status that a listed page reads. None: the browser blocks it.
REQUESTS = [
    *((api, HELLO.body(api), 200) for api in APIS),
    ("/v1/models", None, 200),
    (CHAT, {"messages": []}, 400),
    ("/gnus/v1/vtg/forget", {"tenant": "default"}, None),
    ("/gnus/v1/status", None, None),
    ("/metrics", None, None),
]
PAGE = """<!doctype html><script type="module">
const [node, requests] = %s, statuses = [];
const headers = {"Content-Type": "application/json", Authorization: "Bearer none"};
for (const [path, json] of requests) {
  const post = json && {method: "POST", body: JSON.stringify(json)};
  const read = async (response) => (await response.text()) && response.status;
  statuses.push(await fetch(node + path, {headers, ...post}).then(read, () => null));
  // A form's kind of request needs no preflight, so only the node can refuse it.
  await fetch(node + path, {mode: "no-cors", ...post}).catch(() => null);
}
await fetch("/", {method: "POST", body: JSON.stringify(statuses)});
</script>"""


class Site(ThreadingHTTPServer):
    """Serves the page from an origin of its own, and takes its report."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://localhost:{self.server_port}"
        self.page, self.reports = b"", queue.Queue()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(self.server.page)

    def do_POST(self):
        self.server.reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass


def visit(site, daemon, profile):
    site.page = (PAGE % json.dumps([daemon.url, REQUESTS])).encode()
    flags = ["--headless", "--disable-background-networking", "--no-proxy-server"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # it refuses to run as root
    command = ["chromium", *flags, f"--user-data-dir={profile}", site.origin]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
        try:
            return site.reports.get(timeout=120)
        finally:
            browser.terminate()


def main():
    if not shutil.which("chromium"):
        return __doc__
    listed, other = Site(), Site()
    settings = {"api.port": 0, "api.allowed_origins": listed.origin}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        Daemon(Path(scratch, "home"), settings) as daemon,
    ):
        statuses = visit(other, daemon, Path(scratch, "other"))
        assert statuses == [None] * len(REQUESTS), statuses
        assert not metric(daemon.http.get("/metrics").text, "answers_total")
        statuses = visit(listed, daemon, Path(scratch, "listed"))
        assert statuses == [status for *_, status in REQUESTS], statuses
        assert not metric(daemon.http.get("/metrics").text, "requests_total", route="control")
    print("The listed page used every API and no command. The other page got nothing done.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
