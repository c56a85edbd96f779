"""Puts an example's request to a server, or to an answerer in this process."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import trio

from gnusnode.api.openai.to_jobs import RequestDefaults
from gnusnode.chat.job import Answer, Answerer
from gnusnode.constants import Json
from gnusnode.errors import BadRequest, VerificationFailed
from gnusnode.examples.client import ChatClient, RequestFailed, ServerError
from gnusnode.examples.example import Example, assistant_message, calls_of, text_of

# The key, the model or the address is wrong, so the next request would fail too.
_FATAL_STATUSES = (401, 403, 404, 405)


@dataclass(frozen=True)
class Reply:
    """An answer, or the reason why there is none."""

    message: Json
    cut_short: bool = False  # by max_tokens or the context
    confidence: float | None = None
    logprob: float | None = None  # only from an answerer
    specialist: str | None = None  # its name and version
    refusal: str | None = None


Ask = Callable[[Example], Awaitable[Reply]]


class ServerAsker:
    """An `Ask` that sends each request as it stands. A gnusnode is told not to learn from it."""

    def __init__(
        self,
        client: ChatClient,
        model: str | None = None,
        specialist: str | bool | None = None,
        tenant: str | None = None,
    ) -> None:
        """`model` answers, else the request's if the server lists that, else its first."""
        self._client = client
        given = {"learn": False, "specialist": specialist, "tenant": tenant}
        self._gnus = {key: value for key, value in given.items() if value is not None}
        owners = self._models(required=model is None)
        self._choices = [] if model else list(owners)
        self.model = model or next(iter(owners), "")
        self.is_node = "gnusnode" in owners.values()
        if specialist and not self.is_node:
            raise ServerError(f"{client.address} is not a gnusnode, so it has no specialists.")

    def _models(self, *, required: bool) -> dict[str, object]:
        """Each one's name and owner."""
        try:
            listed = self._client.get("/v1/models")
        except RequestFailed as error:
            if required:
                raise ServerError(f"{self._client.address} lists no models: {error}") from None
            return {}
        with self._client.as_server_errors():
            return {model["id"]: model.get("owned_by") for model in listed.get("data") or ()}

    async def __call__(self, example: Example) -> Reply:
        return await trio.to_thread.run_sync(self._ask, example.request, abandon_on_cancel=True)

    def _ask(self, request: Json) -> Reply:
        try:
            response = self._client.complete(self._body(request))
        except RequestFailed as error:
            if error.status in _FATAL_STATUSES:
                raise ServerError(f"{self._client.address} answered {error}") from None
            return _refused(error)
        with self._client.as_server_errors():
            choice, gnus = response["choices"][0], response.get("gnus") or {}
            message, used = choice["message"], gnus.get("specialist")
            return Reply(
                assistant_message(text_of(message.get("content")), calls_of(message)),
                cut_short=choice.get("finish_reason") == "length",
                confidence=gnus.get("confidence"),
                specialist=_title(used["name"], used["version"]) if used else None,
            )

    def _body(self, request: Json) -> Json:
        if self.model and request.get("model") not in self._choices:
            request = request | {"model": self.model}
        if self.is_node:
            return request | {"gnus": (request.get("gnus") or {}) | self._gnus}
        # Other servers may refuse keys that only we, or only fine-tuning files, have.
        messages = [_without(message, "weight") for message in request["messages"]]
        return _without(request, "gnus") | {"messages": messages}


@dataclass(frozen=True)
class LocalAsker:
    """An `Ask` that gives each request to an answerer, which is told not to learn from it."""

    answerer: Answerer
    defaults: RequestDefaults

    async def __call__(self, example: Example) -> Reply:
        job = example.job(self.defaults)
        job = replace(job, options=replace(job.options, learn=False))
        try:
            async with self.answerer.answer(job) as events:
                [answer] = [event async for event in events if isinstance(event, Answer)]
        except (BadRequest, VerificationFailed) as error:
            return _refused(error)
        used = answer.specialist
        return Reply(
            assistant_message(answer.content, answer.calls),
            cut_short=answer.finish_reason == "length",
            confidence=answer.confidence,
            logprob=answer.logprob,
            specialist=_title(used.name, used.version) if used else None,
        )


def _refused(error: Exception) -> Reply:
    return Reply(assistant_message(""), refusal=str(error))


def _title(name: str, version: object) -> str:
    return f"{name} v{version}"


def _without(fields: Json, key: str) -> Json:
    return {name: value for name, value in fields.items() if name != key}
