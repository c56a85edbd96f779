"""`/v1/responses`."""

from functools import partial

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.bodies import validate
from gnusnode.inference.api.dispatcher import Dispatcher
from gnusnode.inference.api.job_response import json_response
from gnusnode.inference.api.openai.schemas import ChatRequest
from gnusnode.inference.api.responses.request import (
    Item,
    ResponsesRequest,
    chat_body,
    messages_of,
    resolved,
)
from gnusnode.inference.api.responses.store import ResponseStore
from gnusnode.inference.api.responses.writer import ResponsesWriter


class ResponsesRoutes:
    """The handlers. Their names are the `route` label of the metrics."""

    def __init__(self, dispatcher: Dispatcher, store: ResponseStore) -> None:
        self._dispatcher = dispatcher
        self._store = store

    def routes(self) -> list[Route]:
        return [
            Route("/v1/responses", self.responses, methods=["POST"]),
            Route("/v1/responses/compact", self.unsupported, methods=["POST"]),
            Route("/v1/responses/input_tokens", self.unsupported, methods=["POST"]),
            Route("/v1/responses/{id}/cancel", self.unsupported, methods=["POST"]),
            Route("/v1/responses/{id}/input_items", self.unsupported),
            Route("/v1/responses/{id}", self.stored_response, methods=["GET", "DELETE"]),
        ]

    async def responses(self, request: Request) -> Response:
        body = await self._dispatcher.read(request, ResponsesRequest)
        tenant = request.state.caller.tenant(body.gnus.tenant)
        conversation = self._conversation(body, tenant)
        chat = chat_body(body, conversation)
        parsed = await self._dispatcher.parse_translated(request, ChatRequest, chat)

        def keep(response: Json) -> None:
            if body.store:
                answer = messages_of(validate(Item, item) for item in response["output"])
                self._store.add(tenant, response, conversation + answer)

        writer = ResponsesWriter(body, parsed.jobs[0], self._dispatcher.ready().model, keep)
        return self._dispatcher.answer(parsed, writer, partial(to_json, chat))

    async def stored_response(self, request: Request) -> Response:
        tenant = request.state.caller.tenant(request.query_params.get("tenant"))
        response_id = request.path_params["id"]
        if request.method == "DELETE":
            self._store.delete(tenant, response_id)
            return json_response({"id": response_id, "object": "response", "deleted": True})
        if request.query_params.get("stream", "").lower() in ("true", "1"):
            message = "This node does not support `stream` for a stored response. Get it whole."
            raise BadRequest(message, param="stream", code="unsupported_parameter")
        return Response(self._store.response(tenant, response_id), media_type="application/json")

    async def unsupported(self, request: Request) -> Response:
        feature = request.scope["path"].rpartition("/")[2]
        raise BadRequest(f"This node does not support `{feature}`.", code="unsupported_route")

    def _conversation(self, body: ResponsesRequest, tenant: str) -> list[Json]:
        previous = body.previous_response_id
        earlier = self._store.conversation(tenant, previous) if previous else []
        return earlier + messages_of(resolved(body.input, partial(self._store.item, tenant)))
