"""OpenAI's completions, embeddings and list of models."""

import base64
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gnusnode.api.dispatcher import Dispatcher
from gnusnode.api.job_response import json_response
from gnusnode.api.openai.schemas import ChatRequest, CompletionRequest, EmbeddingRequest
from gnusnode.api.openai.writer import (
    ChatFormatter,
    ChoiceFormatter,
    CompletionWriter,
    TextFormatter,
)
from gnusnode.constants import Json
from gnusnode.model.forward import Floats


class OpenAiRoutes:
    """The handlers. Their names are the `route` label of the metrics."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/embeddings", self.embeddings, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
        ]

    async def chat(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, ChatRequest)
        return self._complete(request, body, ChatFormatter)

    async def completions(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, CompletionRequest)
        return self._complete(request, body, TextFormatter)

    async def embeddings(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, EmbeddingRequest)
        made = await self._dispatcher.embed(request, body)
        encode = _base64 if body.encoding_format == "base64" else lambda vector: vector.tolist()
        data = [
            {"object": "embedding", "index": index, "embedding": encode(vector)}
            for index, vector in enumerate(made.vectors)
        ]
        usage = {"prompt_tokens": made.tokens, "total_tokens": made.tokens}
        return json_response({"object": "list", "data": data, "model": made.model, "usage": usage})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(self._listed(request).values())})

    async def model(self, request: Request) -> Response:
        name, listed = request.path_params["name"], self._listed(request)
        if name not in listed:
            self._dispatcher.check_model(name, ())
        return json_response(listed.get(name) or self._describe(name))

    def _complete(
        self,
        request: Request,
        body: ChatRequest | CompletionRequest,
        formatter: type[ChoiceFormatter],
    ) -> Response:
        parsed = self._dispatcher.parse(request, body)
        writer = CompletionWriter(parsed, formatter, self._dispatcher.ready().model)
        return self._dispatcher.answer(parsed, writer, lambda: request.state.body)

    def _listed(self, request: Request) -> dict[str, Json]:
        dispatcher = self._dispatcher
        listed = {name: self._describe(name) for name in dispatcher.model_names()}
        for name, entry in dispatcher.specialists(request.state.caller.tenants).items():
            listed[name] = self._describe(name) | {
                "created": int(entry["created"]),
                "parent": dispatcher.ready().model,
                "specialist": {"name": name, "version": entry["version"]},
            }
        if embedding := dispatcher.embedder.details:
            listed[embedding.name] = self._describe(embedding.name)
        return listed

    def _describe(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "gnusnode"}


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
