"""Ollama's routes, under `/api`."""

import time
from functools import partial

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gnusnode import __version__
from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.dispatcher import Dispatcher
from gnusnode.inference.api.embedder import EmbeddedTexts
from gnusnode.inference.api.job_response import json_response
from gnusnode.inference.api.model_details import ListedModel
from gnusnode.inference.api.ollama.request import (
    EmbedRequest,
    GenerateRequest,
    ModelRequest,
    OllamaChatRequest,
    OllamaRequest,
    chat_body,
    generate_body,
    raw_body,
)
from gnusnode.inference.api.ollama.writer import OllamaWriter, timestamp
from gnusnode.inference.api.openai.schemas import ChatRequest, CompletionRequest, EmbeddingRequest

OLLAMA_VERSION = "0.24.0"  # whose shapes these are. Clients choose features by it

_OPERATORS_COMMANDS = {
    "/api/pull": "`gnusnode model pull NAME`, and then model.name or `gnusnode fleet model NAME`",
    "/api/create": "`gnusnode teach NAME FILE`, or model.name for a GGUF file",
    "/api/blobs/{digest}": "model.name for a GGUF file, or `gnusnode specialist import FILE`",
    "/api/push": "`gnusnode fleet publish SPECIALIST`, or `gnusnode specialist export NAME`",
    "/api/copy": "the setting api.aliases",
    "/api/delete": "`gnusnode model remove NAME`, or `gnusnode specialist remove NAME`",
}
# Ollama's commands show so far a date as "Forever".
_LOADED = {"expires_at": "2200-01-01T00:00:00Z", "size_vram": 0}


class OllamaRoutes:
    """The handlers. Their names are the `route` label of the metrics."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def routes(self) -> list[Route]:
        managing = ["POST", "DELETE", "HEAD"]
        return [
            Route("/api/chat", self.ollama_chat, methods=["POST"]),
            Route("/api/generate", self.ollama_generate, methods=["POST"]),
            Route("/api/embed", self.ollama_embed, methods=["POST"]),
            Route("/api/embeddings", self.ollama_embeddings, methods=["POST"]),
            Route("/api/show", self.ollama_show, methods=["POST"]),
            Route("/api/tags", self.ollama_tags),
            Route("/api/ps", self.ollama_ps),
            Route("/api/version", self.ollama_version),
            *(Route(path, self.ollama_manage, methods=managing) for path in _OPERATORS_COMMANDS),
        ]

    async def ollama_chat(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, OllamaChatRequest)
        if not body.messages:
            return self._load(request, body)
        return await self._answer(request, body, ChatRequest, chat_body(body))

    async def ollama_generate(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, GenerateRequest)
        if not body.prompt:
            return self._load(request, body)
        if body.raw:
            raw = raw_body(body, self._dispatcher.settings.max_tokens)
            return await self._answer(request, body, CompletionRequest, raw)
        return await self._answer(request, body, ChatRequest, generate_body(body))

    async def ollama_embed(self, request: Request) -> Response:
        started_ns = time.monotonic_ns()
        body = await self._dispatcher.read(request, EmbedRequest)
        made = await self._embed(request, body)
        return json_response(
            {
                "model": body.model if body.untagged_model == made.model else made.model,
                "embeddings": [vector.tolist() for vector in made.vectors],
                "total_duration": time.monotonic_ns() - started_ns,
                "load_duration": 0,
                "prompt_eval_count": made.tokens,
            }
        )

    async def ollama_embeddings(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, EmbedRequest)
        made = await self._embed(request, body)
        vector = made.vectors[0].tolist() if made.vectors else []
        return json_response({"embedding": vector, "model": made.model})

    async def ollama_show(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, ModelRequest)
        return json_response(_shown(self._find(request, body)))

    async def ollama_tags(self, request: Request) -> Response:
        listed = self._dispatcher.listed(request.state.caller.tenants).values()
        tags = [_tag(model) | {"modified_at": timestamp(model.created)} for model in listed]
        return json_response({"models": tags})

    async def ollama_ps(self, request: Request) -> Response:
        aliases = set(self._dispatcher.settings.aliases) - {self._dispatcher.ready().model}
        running = [
            _tag(model) | _LOADED | {"context_length": model.details.context}
            for model in self._dispatcher.listed(request.state.caller.tenants).values()
            if model.name not in aliases
        ]
        return json_response({"models": running})

    async def ollama_version(self, request: Request) -> Response:
        return json_response({"version": OLLAMA_VERSION, "gnusnode": __version__})

    async def ollama_manage(self, request: Request) -> Response:
        path = request.scope["path"]
        command = _OPERATORS_COMMANDS.get(path, _OPERATORS_COMMANDS["/api/blobs/{digest}"])
        raise BadRequest(f"A gnusnode's models are managed on the device. Use {command}.")

    async def _answer(
        self,
        request: Request,
        body: OllamaRequest,
        shape: type[ChatRequest | CompletionRequest],
        translated: Json,
    ) -> Response:
        parsed = await self._dispatcher.parse_translated(request, shape, translated)
        writer = OllamaWriter(body, self._dispatcher.ready().model)
        return self._dispatcher.answer(parsed, writer, partial(to_json, translated))

    def _load(self, request: Request, body: OllamaRequest) -> Response:
        return json_response(OllamaWriter(body, self._find(request, body).name).loaded())

    async def _embed(self, request: Request, body: EmbedRequest) -> EmbeddedTexts:
        same = {name: getattr(body, name) for name in ("input", "dimensions", "gnus")}
        asked = EmbeddingRequest.model_construct(model=body.untagged_model, **same)
        return await self._dispatcher.embed(request, asked, truncate=body.truncate)

    def _find(self, request: Request, body: ModelRequest) -> ListedModel:
        return self._dispatcher.find(body.untagged_model, request.state.caller.tenants)


def _tag(model: ListedModel) -> Json:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    file = {"size": model.details.size_bytes, "digest": model.details.digest}
    return {"name": name, "model": name} | file | {"details": _summary(model)}


def _shown(model: ListedModel) -> Json:
    details, family = model.details, model.details.architecture
    return {
        "modelfile": f"FROM {model.name}\n",
        "parameters": f"num_ctx {details.context}",
        "template": "",  # Ollama's are in Go's language, and this model's is in Jinja
        "details": _summary(model),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": details.parameters,
            f"{family}.context_length": details.context,
            f"{family}.embedding_length": details.hidden_size,
        },
        "capabilities": details.capabilities,
        "modified_at": timestamp(model.created),
    }


def _summary(model: ListedModel) -> Json:
    details = model.details
    return {
        "parent_model": model.parent,
        "format": "gguf",
        "family": details.architecture,
        "families": [details.architecture],
        "parameter_size": f"{details.parameters / 1e6:.2f}M" if details.parameters else "",
        "quantization_level": details.quantization,
    }
