"""Run one of the operator's commands on generated text: no shell, an empty folder, and limits."""

import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import trio

from gnusnode.base.constants import MB
from gnusnode.inference.verifiers import rlimit_exec
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.verifiers.verifier import CheckResult

AT_ONCE = 2
OUTPUT_BYTES = 65_536
FILE = "{file}"


class CommandRunner:
    """Runs the operator's commands, a few at a time."""

    def __init__(self, settings: VerifySettings) -> None:
        self._timeout_s = settings.command_timeout_s
        self._memory = settings.command_memory_mb * MB
        self._slots = trio.Semaphore(AT_ONCE)

    async def run(self, name: str, command: Sequence[str], text: str) -> CheckResult:
        """It passes if it exits with 0. The text is never part of an argument."""
        async with self._slots:
            try:
                with tempfile.TemporaryDirectory(
                    prefix="gnusnode-", ignore_cleanup_errors=True
                ) as scratch:
                    status, output = await self._run_in(Path(scratch), command, text)
                    output = output.replace(scratch + os.sep, "").strip()
            except OSError as error:
                return CheckResult.unchecked(f"cannot run {name}: {error.strerror}")
            except trio.TooSlowError:
                return CheckResult(
                    False, f"{name} took over {self._timeout_s:g} s.", f"{name} time"
                )
        if status == 0:
            return CheckResult(True, f"{name} passed.")
        if status == rlimit_exec.CANNOT_START:
            return CheckResult.unchecked(f"cannot run {name}: {output}")
        if status is None:
            return CheckResult(False, f"{name} wrote over {OUTPUT_BYTES} bytes.", f"{name} output")
        return CheckResult(False, f"{name} failed with status {status}. {output}".strip(), name)

    async def _run_in(
        self, scratch: Path, command: Sequence[str], text: str
    ) -> tuple[int | None, str]:
        folder, data = scratch / "empty", text.encode(errors="replace")
        folder.mkdir()
        arguments = [_with_file(argument, scratch, data) for argument in command]
        limits = [str(self._memory), str(math.ceil(self._timeout_s) + 1)]
        (scratch / "input").write_bytes(data)
        with open(scratch / "input", "rb") as stdin:  # noqa: ASYNC230 (just written, so cached)
            process = await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", rlimit_exec.__file__, *limits, *arguments],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=_environment(folder),
                start_new_session=True,
            )
        try:
            with trio.fail_after(self._timeout_s):
                return await _finish(process)
        finally:
            _kill_group(process)
            with trio.CancelScope(shield=True):
                await process.wait()
                if process.stdout is not None:
                    await process.stdout.aclose()


async def _finish(process: trio.Process) -> tuple[int | None, str]:
    """The exit status and the output; no status if it wrote too much."""

    async def kill_leftovers() -> None:
        await process.wait()
        _kill_group(process)  # what it left running would hold the pipe open

    output = bytearray()
    assert process.stdout is not None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(kill_leftovers)
        async for chunk in process.stdout:
            output += chunk
            if len(output) > OUTPUT_BYTES:
                nursery.cancel_scope.cancel()
                return None, ""
    return process.returncode, output.decode(errors="replace")


def _with_file(argument: str, scratch: Path, data: bytes) -> str:
    """`{file}.c` becomes the path of a file `answer.c`, for programs that read no input."""
    if not argument.startswith(FILE):
        return argument
    path = scratch / ("answer" + argument.removeprefix(FILE))
    path.write_bytes(data)
    return str(path)


def _environment(folder: Path) -> dict[str, str]:
    """None of the node's own variables, which may hold secrets."""
    search = os.environ.get("PATH", os.defpath)
    return {"PATH": search, "HOME": str(folder), "TMPDIR": str(folder), "LANG": "C.UTF-8"}


def _kill_group(process: trio.Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
