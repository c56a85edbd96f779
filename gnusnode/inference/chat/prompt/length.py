"""Refuses a hopeless job before seconds go into its prompt or its grammar."""

import hashlib
import json

from gnusnode.base.errors import BadRequest
from gnusnode.base.limits import LruDict
from gnusnode.inference.chat.job import Job
from gnusnode.inference.schemas.patterns import patterns_in
from gnusnode.inference.verifiers.checker_process import CheckerProcess

MAX_TOKEN_CHARACTERS = 32  # on average over a prompt; real text has about 4
MIN_TURN_TOKENS = 3  # that a template puts around a message or a call
MAX_SCHEMAS_LENGTH = 256_000  # of all tools' parameters, whether or not the prompt shows them
MAX_PATTERNS_LENGTH = 32_000
MAX_REMEMBERED = 1024


def check_length(job: Job, context: int) -> None:
    """By what every template shows. Some take quadratic time in the number of turns."""
    calls = [call for message in job.messages for call in message.tool_calls]
    turns = len(job.messages) + len(calls)
    if turns * MIN_TURN_TOKENS > context:
        raise _too_long(f"{turns} messages and tool calls", context)
    check_characters(job.characters + sum(len(c.name) + len(c.arguments) for c in calls), context)
    _check_schemas(job)


def check_characters(characters: int, context: int) -> None:
    if characters > MAX_TOKEN_CHARACTERS * context:
        raise _too_long(f"{characters} characters", context)


def _check_schemas(job: Job) -> None:
    parameters = [tool.parameters for tool in job.tools]
    if len(json.dumps(parameters)) > MAX_SCHEMAS_LENGTH:
        message = f"The parameters of all tools may take {MAX_SCHEMAS_LENGTH} characters at most."
        raise BadRequest(message, param="tools")
    patterns = [each for schema in (job.schema, *parameters) for each in set(patterns_in(schema))]
    if sum(map(len, patterns)) > MAX_PATTERNS_LENGTH:
        message = f"A request's patterns may take {MAX_PATTERNS_LENGTH} characters at most."
        raise BadRequest(message, param="tools" if job.tools else "response_format")


def _too_long(size: str, context: int) -> BadRequest:
    return BadRequest(
        f"The prompt has {size}, and the context holds {context} tokens. "
        "Shorten the prompt, or raise model.context.",
        param="messages",
        code="context_length_exceeded",
    )


class GrammarTrial:
    """Tries a grammar in the checker's process first, if it holds a client's patterns.

    Intersecting regular expressions can take any time, and in the node nothing could interrupt it.
    """

    def __init__(self, checker: CheckerProcess) -> None:
        self._checker = checker
        self._passed = LruDict[bytes, None](MAX_REMEMBERED)  # by tenant and grammar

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
