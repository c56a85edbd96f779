"""What the routes of every API share: tenants, model names, deadlines and counting."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

import trio
from starlette.requests import Request
from starlette.responses import Response

from gnusnode.base import failures
from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, RequestError, Unavailable
from gnusnode.inference.api.activity import Activity
from gnusnode.inference.api.backend import Backend
from gnusnode.inference.api.bodies import M, read_body, validate
from gnusnode.inference.api.embedder import EmbeddedTexts, Embedder
from gnusnode.inference.api.family_stats import FamilyStats
from gnusnode.inference.api.http.errors import NotFound
from gnusnode.inference.api.job_response import Deadlines, JobResponse, Writer
from gnusnode.inference.api.metrics import Metrics
from gnusnode.inference.api.model_details import ListedModel
from gnusnode.inference.api.openai.schemas import ChatRequest, CompletionRequest, EmbeddingRequest
from gnusnode.inference.api.openai.to_jobs import (
    ParsedRequest,
    RequestDefaults,
    deadline_of,
    parse_chat,
    parse_completion,
)
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Answer, Job

LARGE_BODY_BYTES = 32_000

T = TypeVar("T")


class Dispatcher:
    """Takes a request to the backend. Other APIs hand it theirs as a chat or text completion."""

    def __init__(self, settings: ApiSettings) -> None:
        self.settings = settings
        self.backend: Backend | None = None
        self.metrics = Metrics(lambda: self.backend.status() if self.backend else {})
        self.activity = Activity()
        self.deadlines = Deadlines()
        self.traffic = FamilyStats()
        self.embedder = Embedder()
        self._started = time.time()
        self._large_bodies = trio.CapacityLimiter(1)

    def ready(self) -> Backend:
        if self.backend is None:
            raise Unavailable("The node is starting: its model is not loaded yet.", code="starting")
        return self.backend

    async def trouble(self) -> str | None:
        """Why /health should fail, if it should."""
        backend = self.ready()
        return backend.trouble() or await self.activity.health.trouble(backend, self.settings)

    async def fleet_for_metrics(self) -> list[Json]:
        if not (self.backend and self.settings.fleet_metrics):
            return []
        fleet = await self.backend.fleet("anyone")
        return list(fleet["devices"])

    async def read(self, request: Request, shape: type[M]) -> M:
        return await self.work_on(request, lambda: read_body(shape, request.state.body))

    async def work_on(self, request: Request, work: Callable[[], T]) -> T:
        """Large bodies take turns on a thread, so that they hold up no other request."""
        if len(request.state.body) < LARGE_BODY_BYTES:
            return work()
        return await trio.to_thread.run_sync(work, limiter=self._large_bodies)

    def defaults(self, request: Request, named_tenant: str | None) -> RequestDefaults:
        tenant, backend = request.state.caller.tenant(named_tenant), self.ready()
        return RequestDefaults(
            tenant, self.settings, backend.defaults, backend.recommended, backend.assign
        )

    def parse(self, request: Request, body: ChatRequest | CompletionRequest) -> ParsedRequest:
        defaults = self.defaults(request, body.gnus.tenant)
        if body.model and body.model == self.settings.embedding_model:
            raise BadRequest(f"{body.model} makes embeddings, and writes no text.", param="model")
        try:
            self.find(body.model, (defaults.tenant,))
            if isinstance(body, ChatRequest):
                return parse_chat(body, defaults)
            return parse_completion(body, defaults)
        except RequestError:  # A change may be the cause, such as an alias that was removed.
            self.activity.begin(defaults.tenant, body.model, self.ready().specialists())(None)
            raise

    async def parse_translated(
        self, request: Request, shape: type[ChatRequest | CompletionRequest], body: Json
    ) -> ParsedRequest:
        return self.parse(request, await self.work_on(request, lambda: validate(shape, body)))

    def answer(self, parsed: ParsedRequest, writer: Writer, body: Callable[[], bytes]) -> Response:
        """`body` gives the request in OpenAI's form, which is how feedback keeps it."""
        backend = self.ready()
        if backend.answerer is None:
            raise Unavailable("This node has no model. Set model.name.", code="no_model")
        first = parsed.jobs[0]
        tally = self.activity.begin(first.tenant, first.options.specialist, backend.specialists())

        @failures.contain("statistics and feedback")
        def count(job: Job, answer: Answer) -> None:
            self.metrics.count_answer(job.tenant, answer)
            self.activity.count_answer(answer)
            tally(answer)
            self.traffic.add(job.tenant, answer)
            self.ready().feedback.observe(body(), job, answer)

        count_failure = partial(tally, None)
        return JobResponse(parsed, writer, backend.answerer, self.deadlines, count, count_failure)

    async def embed(
        self, request: Request, body: EmbeddingRequest, *, truncate: bool = False
    ) -> EmbeddedTexts:
        tenant = self.defaults(request, body.gnus.tenant).tenant
        with self.deadlines.within(deadline_of(body.gnus, self.settings)):
            await self.embedder.model()  # it is listed once it has loaded
            if body.model != self.settings.embedding_model:
                self.find(body.model, ())
            made = await self.embedder.embed(tenant, body.input, body.dimensions, truncate=truncate)
        self.metrics.count_embedded(made.tokens)
        return made

    def listed(self, tenants: Sequence[str]) -> dict[str, ListedModel]:
        """The model, its aliases, the tenants' specialists and the embedding model."""
        backend = self.ready()
        aliases = [alias for alias in self.settings.aliases if "*" not in alias]
        names = [backend.model, *aliases] if backend.answerer else []
        listed = [ListedModel(name, backend.details, self._started) for name in names]
        for each in backend.specialists():
            if each["tenant"] in tenants:
                details = replace(backend.details, digest=each["hash"], size_bytes=each["bytes"])
                taught = each["created"], backend.model, each["version"]
                listed.append(ListedModel(each["name"], details, *taught))
        if embedding := self.embedder.details:
            listed.append(ListedModel(embedding.name, embedding, self._started))
        return {model.name: model for model in listed}

    def find(self, name: str | None, tenants: Sequence[str]) -> ListedModel:
        backend = self.ready()
        name = name or backend.model
        listed = self.listed(tenants)
        taught = {each.name.lower(): each for each in listed.values() if each.parent}
        if found := listed.get(name) or taught.get(name.lower().removesuffix(":latest")):
            return found
        if name == backend.model or any(fnmatchcase(name, a) for a in self.settings.aliases):
            return ListedModel(name, backend.details, self._started)
        raise NotFound(
            f"This node serves {backend.model}, not {name[:100]!r}. api.aliases adds names for it.",
            param="model",
            code="model_not_found",
        )
