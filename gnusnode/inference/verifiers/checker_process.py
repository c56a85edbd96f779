"""A child process that does all parsing and validating.

A client's schema can hold a pattern that never ends, and a parser can overflow its stack. A thread
cannot be killed, holds the GIL and takes the node down if it crashes, so a process does this work.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import trio

import gnusnode
from gnusnode.inference.verifiers.verifier import CheckResult

WAIT_S = 30.0  # the child bounds its own CPU time far lower; this is for a machine under load

Language = Literal["json", "python", "sql"]


class CheckerProcess:
    """A client of the child process. It starts it on first use, and again if it dies."""

    def __init__(self) -> None:
        self._process: trio.Process | None = None
        self._turn = trio.Lock()

    async def check(self, language: Language, text: str, context: str = "") -> CheckResult:
        """`context` is JSON's schema, or the prompt that declares SQL's tables."""
        reply = await self._ask(language, text, context)
        if reply is None:
            return CheckResult.unchecked("checking it takes too much time or memory")
        return CheckResult(*reply)

    async def mend(self, text: str) -> str:
        """The nearest JSON text; empty if there is none."""
        return await self._ask("mend", text, "") or ""

    async def is_too_costly(self, grammar: str) -> bool:
        """Whether compiling it ends a process that otherwise works."""
        ended = await self._ask("grammar", grammar, "") is None
        return ended and await self._ask("grammar", 'start: "a"', "") is not None

    async def warm(self) -> None:
        """Start the process now, so that it loads while the model is still writing."""
        if self._process is None and not self._turn.locked():
            async with self._turn:
                await self._start()

    async def aclose(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
                if process.stdio is not None:
                    await process.stdio.aclose()

    async def _ask(self, *question: str) -> Any:
        async with self._turn:
            line = b""
            try:
                with trio.move_on_after(WAIT_S):
                    line = await self._exchange(json.dumps(question).encode() + b"\n")
            finally:
                if not line:  # dead, or cancelled with a reply still to come
                    await self.aclose()
        return json.loads(line) if line else None

    async def _exchange(self, question: bytes) -> bytes:
        await self._start()
        if self._process is None or (pipes := self._process.stdio) is None:
            return b""
        line = bytearray()
        try:
            await pipes.send_all(question)
            async for chunk in pipes:
                line += chunk
                if line.endswith(b"\n"):
                    return bytes(line)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass
        return b""

    async def _start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        await self.aclose()
        try:
            self._process = await trio.lowlevel.open_process(
                [sys.executable, "-m", "gnusnode.inference.verifiers.checks"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a warning could quote the answer
                cwd=Path(gnusnode.__file__).parent.parent,  # `-m` imports from here first
                start_new_session=True,  # Ctrl-C is for the node, which drains its requests
            )
        except OSError:
            self._process = None
