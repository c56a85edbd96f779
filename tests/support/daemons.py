"""Real daemons for tests and benchmarks: the real command, on a real socket."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx2

TEST_SETTINGS = {"model.name": "smollm2-135m", "model.threads": 1, "model.context": 2048}
LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def gnusnode(*arguments, check=False, **options):
    """Run a command to its end, and return the CompletedProcess with its text."""
    command = [sys.executable, "-m", "gnusnode", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, check=check, **options
    )


def eventually(condition, seconds=60):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


class Daemon:
    """`gnusnode run` on a home. Settings given here are flags, and so beat config.toml."""

    program = (sys.executable, "-m", "gnusnode")

    def __init__(self, home, settings=None, *flags, env=None):
        self.home = Path(home)
        self.socket = self.home / "gnusnode.sock"
        self.settings = {
            key: value
            for key, value in (TEST_SETTINGS | (settings or {})).items()
            if value is not None
        }
        self.flags = flags
        self.env = os.environ | (env or {})
        self.http = httpx2.Client(
            transport=httpx2.HTTPTransport(uds=str(self.socket)),
            base_url="http://node",
            timeout=240,
        )
        self._log = self.home.with_name(self.home.name + ".log")

    def start(self, *, wait=True):
        self.home.mkdir(parents=True, exist_ok=True)
        sets = [f"--set={key}={value}" for key, value in self.settings.items()]
        command = [*self.program, "run", "--home", self.home, *sets, *self.flags]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env)
        return self.wait() if wait else self

    def wait(self):
        try:
            eventually(self._healthy, 180)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self):
        """Stop it as a service manager would, and return its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def address(self):
        return self.status()["addresses"][0]

    @property
    def url(self):
        """Of its port, if `api.port` is set."""
        return eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+", self.log))[0]

    def status(self):
        return self.http.get("/gnus/v1/status").json()

    def chat(self, prompt, **fields):
        """A greedy completion's body. `prompt` is a user's text or a list of messages."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"messages": messages, "temperature": 0, "max_tokens": 32} | fields
        response = self.http.post("/v1/chat/completions", json=body)
        assert response.status_code == 200, f"{response.text}\n{self.log[-2000:]}"
        return response.json()

    def _healthy(self):
        assert self.process.poll() is None, f"the daemon exited:\n{self.log}"
        try:
            return self.http.get("/health").status_code == 200
        except httpx2.TransportError:
            return False
