"""A server in a process of its own, for the length of a `with` block."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gnusnode.base.constants import MB
from gnusnode.base.errors import GnusError, explained
from gnusnode.base.home import Home
from gnusnode.cli.bench.workload import BenchError
from gnusnode.teaching.examples.client import ChatClient, ServerError

_START_S = 300
_STOP_S = 60
_POLL_S = 0.05
_LOG_TAIL_BYTES = 1500


@dataclass(frozen=True)
class ServerProcess:
    """A running server, and how long it took to start."""

    client: ChatClient
    pid: int
    start_s: float  # until /health said yes


@contextmanager
def serving(command: Sequence[str], socket: Path) -> Iterator[ServerProcess]:
    """Its client tries no request again, which would count as the server's time."""
    with tempfile.TemporaryFile() as log, closing(ChatClient(str(socket), retries=0)) as client:
        started = time.monotonic()
        with explained(f"Cannot run {command[0]}", BenchError):
            process = subprocess.Popen(
                command, env=_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            while not _is_ready(client):
                if process.poll() is not None or time.monotonic() > started + _START_S:
                    raise BenchError(f"The server did not start. Its log ends:\n{_tail(log)}")
                time.sleep(_POLL_S)
            try:
                yield ServerProcess(client, process.pid, time.monotonic() - started)
            except GnusError as error:
                if process.poll() is None:
                    raise
                raise BenchError(f"{error} The server's log ends:\n{_tail(log)}") from None
        finally:
            _stop(process)


def serving_node(
    home: Path, model: str, settings: Sequence[str], flags: Sequence[str] = ()
) -> AbstractContextManager[ServerProcess]:
    """`settings` are KEY=VALUE."""
    return serving(_command("run", home, settings, [*flags, "--model", model]), Home(home).socket)


def interrupt_on_sigterm() -> None:
    """As Ctrl-C does, so that our servers are stopped too. Trio has its own handler for that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def run_command(name: str, home: Path, settings: Sequence[str], flags: Sequence[str]) -> None:
    """One of our commands, to its end."""
    command = _command(name, home, settings, flags)
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"`gnusnode {name}` failed:\n{done.stderr[-_LOG_TAIL_BYTES:].strip()}")


def _command(name: str, home: Path, settings: Sequence[str], flags: Sequence[str]) -> list[str]:
    sets = [f"--set={setting}" for setting in settings]
    return [sys.executable, "-m", "gnusnode", name, "--home", str(home), *sets, *flags]


def _environment() -> dict[str, str]:
    """The operator's variables could join a measured node to a real swarm, or change one arm."""
    ours = {key for key in os.environ if key.startswith("GNUSNODE_")} - {"GNUSNODE_CACHE"}
    return {key: value for key, value in os.environ.items() if key not in ours}


def peak_memory_mb(pid: int) -> float | None:
    """The most that the process ever had resident, mapped model included. Linux only."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return None
    peak = re.search(r"VmHWM:\s*(\d+) kB", status)
    return int(peak[1]) * 1024 / MB if peak else None


def _is_ready(client: ChatClient) -> bool:
    try:
        client.get("/health")
    except ServerError:
        return False
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _tail(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES)
    return os.pread(log.fileno(), _LOG_TAIL_BYTES, start).decode(errors="replace").strip()
