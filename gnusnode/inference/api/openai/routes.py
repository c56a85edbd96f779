"""OpenAI's completions, embeddings and list of models."""

import base64

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gnusnode.base.constants import Json
from gnusnode.inference.api.dispatcher import Dispatcher
from gnusnode.inference.api.job_response import json_response
from gnusnode.inference.api.model_details import ListedModel
from gnusnode.inference.api.openai.schemas import ChatRequest, CompletionRequest, EmbeddingRequest
from gnusnode.inference.api.openai.writer import (
    ChatFormatter,
    ChoiceFormatter,
    CompletionWriter,
    TextFormatter,
)
from gnusnode.inference.model.forward import Floats


class OpenAiRoutes:
    """The handlers. Their names are the `route` label of the metrics."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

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
        listed = self._dispatcher.listed(request.state.caller.tenants).values()
        return json_response({"object": "list", "data": list(map(_described, listed))})

    async def model(self, request: Request) -> Response:
        found = self._dispatcher.find(request.path_params["name"], request.state.caller.tenants)
        return json_response(_described(found))

    def _complete(
        self,
        request: Request,
        body: ChatRequest | CompletionRequest,
        formatter: type[ChoiceFormatter],
    ) -> Response:
        parsed = self._dispatcher.parse(request, body)
        writer = CompletionWriter(parsed, formatter, self._dispatcher.ready().model)
        return self._dispatcher.answer(parsed, writer, lambda: request.state.body)


def _described(model: ListedModel) -> Json:
    entry = {"id": model.name, "object": "model", "created": int(model.created)}
    taught = {"parent": model.parent, "specialist": {"name": model.name, "version": model.version}}
    return entry | {"owned_by": "gnusnode"} | (taught if model.parent else {})


def _base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
