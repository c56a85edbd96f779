"""What the node hands to the server once it has something to serve."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.metrics import NodeStatus
from gnusnode.inference.api.model_details import ModelDetails
from gnusnode.inference.api.openai.to_jobs import RequestDefaults
from gnusnode.inference.chat.job import Answer, Answerer, Job
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import ModelSettings


class Upload:
    """A file on its way to an operator command, which finds it in its arguments as `upload`.

    Files cross the socket, since a daemon in a sandbox cannot reach the operator's folders.
    """

    def __init__(self, size: int, arriving: AsyncIterator[bytes]) -> None:
        self.size, self._arriving = size, arriving
        self._buffer = bytearray()

    async def read(self, size: int) -> bytes:
        """Fewer bytes only at the end."""
        while len(self._buffer) < size and (data := await anext(self._arriving, None)) is not None:
            self._buffer += data
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data

    async def whole(self, max_bytes: int, limit: str) -> bytes:
        if self.size > max_bytes:
            raise BadRequest(f"The file has {self.size:,} bytes, and {limit} {max_bytes:,}.")
        return await self.read(self.size)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Download:
    """The result of an operator command that gives a file."""

    file: Readable
    reply: Json  # short, since it travels in a header

    def chunks(self) -> Iterator[bytes]:
        with closing(self.file):
            yield from iter(partial(self.file.read, MB), b"")


# A `GnusError` reaches the operator as its message.
Control = Mapping[str, Callable[[Json], Awaitable[Json | Download]]]

# Who wants the fleet's list: a person at `fleet status`, or a program that may ask again and again.
Asker = Literal["person", "operator", "anyone"]


class Feedback(Protocol):
    """Keeps examples for the tenants that opt in."""

    async def correct(self, line: Json, defaults: RequestDefaults) -> str | None:
        """Store a posted example and return any warning, or raise a `RequestError`."""

    def observe(self, body: bytes, job: Job, answer: Answer) -> None:
        """Is shown every answer, with its request as a chat body, and may keep an unsure one."""


@dataclass(frozen=True)
class Backend:
    """What the routes need of the services that run now."""

    answerer: Answerer | None  # None on a node that has no model and routes nothing
    model: str
    defaults: ModelSettings
    status: Callable[[], NodeStatus]
    trouble: Callable[[], str | None]  # why /health should fail, if it should
    fleet: Callable[[Asker], Awaitable[Json]]
    control: Control
    settled: Callable[[], Awaitable[None]]  # waits out a reload
    recommended: RecommendedSampling
    specialists: Callable[[], list[Json]]  # name, version, tenant, hash, bytes and created
    assign: Callable[[Job], Job]  # writes in a job's specialist
    feedback: Feedback
    details: ModelDetails
