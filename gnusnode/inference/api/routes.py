"""The application: each API's routes, and the node's own."""

import json
from collections.abc import Callable
from importlib.resources import files
from typing import NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from gnusnode.base.constants import Json
from gnusnode.base.errors import Forbidden, Unavailable
from gnusnode.inference.api.backend import Download, Upload
from gnusnode.inference.api.bodies import read_json
from gnusnode.inference.api.dispatcher import Dispatcher
from gnusnode.inference.api.http.auth import Authenticator, Caller, PagesMiddleware
from gnusnode.inference.api.http.errors import NotFound, WrongMethod
from gnusnode.inference.api.http.middleware import RequestMiddleware
from gnusnode.inference.api.metrics import CONTENT_TYPE
from gnusnode.inference.api.ollama.routes import OllamaRoutes
from gnusnode.inference.api.openai.routes import OpenAiRoutes
from gnusnode.inference.api.responses.routes import ResponsesRoutes
from gnusnode.inference.api.responses.store import ResponseStore

_ROLLOUT_FIGURES = ("number", "latest", "state", "fetched", "total", "left_out", "summary")
_PAGE_PATHS = ("/", "/page.css", "/page.js", "/common.js", "/fleet.js")
_PAGE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def application(
    dispatcher: Dispatcher, store: ResponseStore, authenticator: Callable[[], Authenticator]
) -> Starlette:
    app = Starlette(
        routes=[
            *OpenAiRoutes(dispatcher).routes(),
            *ResponsesRoutes(dispatcher, store).routes(),
            *OllamaRoutes(dispatcher).routes(),
            *NodeRoutes(dispatcher).routes(),
        ],
        middleware=[
            Middleware(PagesMiddleware, lambda: authenticator().allowed_origins),
            Middleware(RequestMiddleware, authenticator, dispatcher.metrics, dispatcher.activity),
        ],
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False
    return app


class NodeRoutes:
    """The handlers that are gnusnode's own. Their names are the `route` label of the metrics."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._ready = dispatcher.ready

    def routes(self) -> list[Route]:
        return [
            Route("/v1/feedback", self.feedback, methods=["POST"]),
            Route("/health", self.health),
            Route("/metrics", self.scrape),
            Route("/gnus/v1/status", self.status),
            Route("/gnus/v1/fleet", self.fleet),
            Route("/gnus/v1/{name:path}", self.control, methods=["POST", "PUT"]),
            *(Route(path, self.page) for path in _PAGE_PATHS),
        ]

    async def feedback(self, request: Request) -> Response:
        line = await self._dispatcher.work_on(request, lambda: read_json(request.state.body))
        match line:
            case {"request": {"gnus": {"tenant": str(named)}}} | {"gnus": {"tenant": str(named)}}:
                defaults = self._dispatcher.defaults(request, named)
            case _:
                defaults = self._dispatcher.defaults(request, None)
        reply = {"object": "feedback", "kept": True}
        warning = await self._ready().feedback.correct(line, defaults)
        return JSONResponse(reply | {"warning": warning} if warning else reply)

    async def health(self, request: Request) -> Response:
        stopping = self._dispatcher.deadlines.stopping
        if trouble := "The node is stopping." if stopping else await self._dispatcher.trouble():
            raise Unavailable(trouble)
        return JSONResponse({"status": "ok"})

    async def scrape(self, request: Request) -> Response:
        devices = await self._dispatcher.fleet_for_metrics()
        text = self._dispatcher.metrics.render(request.state.caller.sees, devices)
        return Response(text, media_type=CONTENT_TYPE)

    async def status(self, request: Request) -> Response:
        backend = self._ready()
        caller = request.state.caller
        status = {
            "uptime_s": self._dispatcher.activity.uptime_s,
            "trouble": await self._dispatcher.trouble(),
            "traffic": self._dispatcher.traffic.describe(caller.sees),
        }
        return JSONResponse(status | _without_other_tenants(dict(backend.status()), caller))

    async def fleet(self, request: Request) -> Response:
        caller = request.state.caller
        if caller.sees_all:
            fresh = "fresh" in request.query_params
            return JSONResponse(await self._ready().fleet("person" if fresh else "operator"))
        fleet = await self._ready().fleet("anyone")
        devices = [_device_for(caller, each) for each in fleet["devices"]]
        # A stage names settings, and the specialists of any tenant.
        return JSONResponse(fleet | {"devices": devices, "stages": []})

    async def control(self, request: Request) -> Response:
        if not request.state.caller.origin.operator:
            raise Forbidden("Only the node's own user and root may do this, on its socket.")
        if "origin" in request.headers:  # a proxy may have brought it to the socket
            raise Forbidden("Web pages may not do this.")
        name = request.path_params["name"]
        await self._ready().settled()
        command = self._ready().control.get(name)
        if command is None:
            raise NotFound(f"This node has no command {name!r}.")
        if request.method == "PUT":  # The body is a file.
            size = int(request.headers.get("content-length", 0))
            arguments = read_json(request.headers.get("gnus-arguments", "{}").encode())
            arguments["upload"] = Upload(size, request.state.chunks)
        else:
            arguments = read_json(request.state.body or b"{}")
        result = await command(arguments)
        if request.method == "PUT":
            request.state.chunks.close()  # Whatever is left unread would block the connection.
        if isinstance(result, Download):
            headers = {"Gnus-Reply": json.dumps(result.reply)}
            return StreamingResponse(result.chunks(), headers=headers)
        return JSONResponse(result)

    async def page(self, request: Request) -> Response:
        name = request.scope["path"].removeprefix("/") or "index.html"
        content = (files("gnusnode.inference.api") / "page" / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[name.split(".")[1]])


def _without_other_tenants(status: Json, caller: Caller) -> Json:
    if vtg := status.get("vtg"):
        vtg["by_tenant"] = {name: n for name, n in vtg["by_tenant"].items() if caller.sees(name)}
    if "specialists" in status:
        status["specialists"] = [s for s in status["specialists"] if caller.sees(s["tenant"])]
    if "faults" in status and not caller.sees_all:
        status["faults"] = _without_causes(status["faults"])
    for peer in status.get("peers", ()):
        peer["tenants"] = list(filter(caller.sees, peer["tenants"]))
    return status


def _device_for(caller: Caller, device: Json) -> Json:
    seen = [each for each in device["specialists"] if caller.sees(each["tenant"])]
    rollout = device["rollout"]
    return device | {
        "specialists": seen,
        "other_specialists": device["other_specialists"] + len(device["specialists"]) - len(seen),
        "rollout": rollout and {key: rollout[key] for key in _ROLLOUT_FIGURES},
        "staged": [],
        "faults": _without_causes(device["faults"]),
    }


def _without_causes(faults: list[str]) -> list[str]:
    """A cause follows a colon, and may name another tenant, its specialists or its key file."""
    return [fault.partition(": ")[0].removesuffix(".") + "." for fault in faults]


async def _no_route(request: Request, error: Exception) -> NoReturn:
    route = f"{request.method} {request.scope['path'][:100]}"
    if isinstance(error, HTTPException) and error.headers:
        raise WrongMethod(f"There is no {route}. Use {error.headers['Allow']}.")
    raise NotFound(f"There is no {route}.")
