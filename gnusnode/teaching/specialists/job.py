"""The job that a specialist carries, so that a client need send only the user's text. No I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from gnusnode.base.constants import Json
from gnusnode.inference.chat.job import Job
from gnusnode.inference.model.messages import Message, Schema, Tool

JSON_MODE = {"type": "object"}


@dataclass(frozen=True)
class TaughtJob:
    """What the requests of a specialist's examples had, besides the conversation."""

    instructions: str | None = None
    schema: Schema | None = None
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    one_call: bool = False
    table: Json | None = None  # the columns, if the examples were a table's rows

    @classmethod
    def of(cls, jobs: Sequence[Job], table: Json | None = None) -> "TaughtJob":
        """The commonest job among the examples'."""
        encoded = Counter(msgspec.json.encode(cls._of_one(job)) for job in jobs)
        [(commonest, _)] = encoded.most_common(1)
        return replace(msgspec.json.decode(commonest, type=cls), table=table)

    @classmethod
    def _of_one(cls, job: Job) -> "TaughtJob":
        instructions = next((each.content for each in job.messages if each.role == "system"), None)
        must_call = job.tool_choice in ("required", "named")
        return cls(instructions, job.schema, job.tools, must_call, job.parallel_tool_calls is False)

    def complete(self, job: Job) -> Job:
        """The request with what it left out. What it brings wins."""
        if job.prompt is not None:
            return job
        if self.instructions and not any(each.role == "system" for each in job.messages):
            job = replace(job, messages=(Message("system", self.instructions), *job.messages))
        if job.tools or job.schema not in (None, JSON_MODE):
            return job
        if job.schema is None and job.tool_choice == "auto" and self.tools:
            job = replace(
                job,
                tools=self.tools,
                tool_choice="required" if self.must_call else "auto",
                parallel_tool_calls=False if self.one_call else job.parallel_tool_calls,
            )
        return job if self.schema is None else replace(job, schema=self.schema)
