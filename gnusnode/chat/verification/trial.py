"""Tries a grammar in the checker's process first, if it holds a client's patterns.

Intersecting regular expressions can take any time, and in the node nothing could interrupt it.
"""

import hashlib

from gnusnode.chat.job import Job
from gnusnode.errors import BadRequest
from gnusnode.schemas.patterns import patterns_in
from gnusnode.verifiers.checker_process import CheckerProcess

MAX_REMEMBERED = 1024


class GrammarTrial:
    """Remembers, for each tenant, the grammars that have passed."""

    def __init__(self, checker: CheckerProcess) -> None:
        self._checker = checker
        self._passed: dict[bytes, None] = {}

    async def check(self, job: Job, grammar: str | None) -> None:
        """Raises `BadRequest`."""
        schemas = [job.schema, *(tool.parameters for tool in job.tools)]
        if grammar is None or not any(patterns_in(schemas)):
            return
        key = hashlib.sha256(f"{job.tenant}\0{grammar}".encode()).digest()
        if key not in self._passed and await self._checker.is_too_costly(grammar):
            raise BadRequest(
                "The schema's patterns take too much time or memory to compile. "
                "Use fewer look-aheads, or fewer patterns.",
                param="tools" if job.tools else "response_format",
                code="invalid_schema",
            )
        self._passed[key] = None
        if len(self._passed) > MAX_REMEMBERED:
            del self._passed[next(iter(self._passed))]
