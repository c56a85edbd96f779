"""Every request passes here: admitted, read within limits, and dropped if its client leaves."""

from collections.abc import Callable
from contextlib import suppress

import trio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gnusnode.inference.api.activity import Activity
from gnusnode.inference.api.http.auth import Authenticator
from gnusnode.inference.api.http.errors import ErrorResponse, TooLarge, TooSlow
from gnusnode.inference.api.metrics import Metrics

MAX_BODY_BYTES = 2_000_000
UPLOAD_S = 30
LINGER_S = 2
HUNG_UP = 499


class RequestMiddleware:
    """Routes find the `caller` and the `body` in the request's state."""

    def __init__(
        self,
        app: ASGIApp,
        authenticator: Callable[[], Authenticator],
        metrics: Metrics,
        activity: Activity,
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._metrics, self._activity = metrics, activity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        state, upload = scope["state"], _Upload()
        finished = False

        async def send_whole(message: Message) -> None:
            nonlocal finished
            state.setdefault("status", message.get("status"))
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            # Hypercorn reports a finished response as a disconnect, while still inside this call.
            with trio.CancelScope(shield=True):
                await send(message)

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(upload.follow, receive, nursery.cancel_scope)
                await self._respond(scope, upload, receive, send_whole)
                nursery.cancel_scope.cancel()
        finally:
            route = getattr(scope.get("endpoint"), "__name__", "none")
            status, body = state["status"] if finished else None, state.get("body", b"")
            self._metrics.count_request(route, status or HUNG_UP)
            self._activity.count_request(scope["method"], scope["path"], status, body)

    async def _respond(self, scope: Scope, upload: "_Upload", receive: Receive, send: Send) -> None:
        state = scope["state"]
        try:
            state["caller"] = self._authenticator().admit(
                state["origin"],
                Headers(scope=scope),
                public=scope["path"] == "/health",
                allowed_page=state.get("allowed_page", False),
            )
            if scope["method"] == "PUT" and state["origin"].operator:
                state["chunks"] = upload.chunks  # of a file, which its command bounds
            else:
                state["body"] = await upload.read()
            await self._app(scope, receive, send)
        except Exception as error:
            failure = ErrorResponse.of(error)
            await upload.discard()
            if "status" not in state:
                await failure.response(scope["path"])(scope, receive, send)


class _Upload:
    """All that a client sends: its body, and then its leaving."""

    def __init__(self) -> None:
        self._arrived, self.chunks = trio.open_memory_channel[bytes](0)
        self._ended = trio.Event()

    async def follow(self, receive: Receive, request: trio.CancelScope) -> None:
        while (message := await receive())["type"] == "http.request":
            with suppress(trio.BrokenResourceError):  # it is no longer wanted
                await self._arrived.send(message["body"])
            if not message["more_body"]:
                self._arrived.close()
                self._ended.set()
        request.cancel()

    async def read(self) -> bytes:
        body = bytearray()
        with trio.move_on_after(UPLOAD_S):
            async for chunk in self.chunks:
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise TooLarge(f"The body may take {MAX_BODY_BYTES} bytes at most.")
            return bytes(body)
        raise TooSlow(f"The body did not arrive within {UPLOAD_S} s.")

    async def discard(self) -> None:
        """Let the client finish: one that is cut off in mid-send may never read why."""
        self.chunks.close()
        with trio.move_on_after(LINGER_S):
            await self._ended.wait()
