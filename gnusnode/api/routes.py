"""What each route returns."""

import time
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from importlib.resources import files
from typing import NoReturn

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gnusnode.api.backend import Backend
from gnusnode.api.bodies import read_body, read_json
from gnusnode.api.family_stats import FamilyStats
from gnusnode.api.http.auth import Authenticator, Caller
from gnusnode.api.http.deadlines import Deadlines
from gnusnode.api.http.errors import NotFound, WrongMethod
from gnusnode.api.http.middleware import RequestMiddleware
from gnusnode.api.metrics import CONTENT_TYPE, Metrics
from gnusnode.api.openai import schemas
from gnusnode.api.openai.choices import ChatFormatter, ChoiceFormatter, TextFormatter
from gnusnode.api.openai.response import CompletionResponse
from gnusnode.api.openai.to_jobs import ParsedRequest, RequestDefaults, parse_chat, parse_completion
from gnusnode.api.settings import ApiSettings
from gnusnode.chat.job import Answer, Job
from gnusnode.constants import Json
from gnusnode.errors import Forbidden, Unavailable

_PAGE_TYPES = {"index.html": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; formatter-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Routes:
    """The handlers. Their names are the `route` label of the metrics."""

    def __init__(self, settings: ApiSettings, authenticator: Authenticator) -> None:
        self.settings = settings
        self.authenticator = authenticator
        self.backend: Backend | None = None
        self.metrics = Metrics()
        self.deadlines = Deadlines()
        self._traffic = FamilyStats()
        self._started = int(time.time())

    def app(self) -> Starlette:
        app = Starlette(
            routes=[
                Route("/v1/chat/completions", self.chat, methods=["POST"]),
                Route("/v1/completions", self.completions, methods=["POST"]),
                Route("/v1/feedback", self.feedback, methods=["POST"]),
                Route("/v1/models", self.models),
                Route("/v1/models/{name:path}", self.model),
                Route("/health", self.health),
                Route("/metrics", self.scrape),
                Route("/gnus/v1/status", self.status),
                Route("/gnus/v1/{name:path}", self.control, methods=["POST"]),
                *(Route(path, self.page) for path in ("/", "/page.css", "/page.js")),
            ],
            middleware=[Middleware(RequestMiddleware, lambda: self.authenticator, self.metrics)],
            exception_handlers={HTTPException: _no_route},
        )
        app.router.redirect_slashes = False
        return app

    async def chat(self, request: Request) -> Response:
        body = read_body(schemas.ChatRequest, request.state.body)
        parsed = parse_chat(body, self._defaults(request, body))
        return self._complete(request, parsed, ChatFormatter)

    async def completions(self, request: Request) -> Response:
        body = read_body(schemas.CompletionRequest, request.state.body)
        parsed = parse_completion(body, self._defaults(request, body))
        return self._complete(request, parsed, TextFormatter)

    async def feedback(self, request: Request) -> Response:
        backend, line = self._ready(), read_json(request.state.body)
        if backend.feedback is None:
            raise NotFound("This node keeps no feedback.")
        match line:
            case {"request": {"gnus": {"tenant": str(named)}}} | {"gnus": {"tenant": str(named)}}:
                tenant = request.state.caller.tenant(named)
            case _:
                tenant = request.state.caller.tenant(None)
        defaults = RequestDefaults(tenant, self.settings, backend.defaults)
        await backend.feedback.correct(line, defaults)
        return JSONResponse({"object": "feedback", "kept": True})

    async def models(self, request: Request) -> Response:
        backend = self._ready()
        aliases = [alias for alias in self.settings.aliases if "*" not in alias]
        names = dict.fromkeys([backend.model, *aliases]) if backend.answerer else {}
        taught = self._specialists(request.state.caller.tenants)
        listed = [self._describe(name, taught) for name in {**names, **taught}]
        return JSONResponse({"object": "list", "data": listed})

    async def model(self, request: Request) -> Response:
        name, tenants = request.path_params["name"], request.state.caller.tenants
        self._check_model(name, tenants)
        return JSONResponse(self._describe(name, self._specialists(tenants)))

    async def health(self, request: Request) -> Response:
        if (
            trouble := "The node is stopping."
            if self.deadlines.stopping
            else self._ready().trouble()
        ):
            raise Unavailable(trouble)
        return JSONResponse({"status": "ok"})

    async def scrape(self, request: Request) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE)

    async def status(self, request: Request) -> Response:
        backend = self._ready()
        caller = request.state.caller
        status = {
            "uptime_s": max(0, int(time.time()) - self._started),
            "trouble": backend.trouble(),
            "traffic": self._traffic.describe(caller.sees),
        }
        return JSONResponse(status | _without_other_tenants(backend.status(), caller))

    async def control(self, request: Request) -> Response:
        if not request.state.caller.origin.operator:
            raise Forbidden("Only the node's own user and root may do this, on its socket.")
        name = request.path_params["name"]
        command = self._ready().control.get(name)
        if command is None:
            raise NotFound(f"This node has no command {name!r}.")
        return JSONResponse(await command(read_json(request.state.body or b"{}")))

    async def page(self, request: Request) -> Response:
        name = request.scope["path"].removeprefix("/") or "index.html"
        content = (files("gnusnode.api") / "page" / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=_PAGE_TYPES[name])

    def _ready(self) -> Backend:
        if self.backend is None:
            raise Unavailable("The node is starting: its model is not loaded yet.", code="starting")
        return self.backend

    def _defaults(self, request: Request, body: schemas.BaseRequest) -> RequestDefaults:
        tenant = request.state.caller.tenant(body.gnus.tenant)
        if body.model:
            self._check_model(body.model, (tenant,))
        backend = self._ready()
        return RequestDefaults(tenant, self.settings, backend.defaults, backend.recommended)

    def _complete(
        self, request: Request, parsed: ParsedRequest, formatter: type[ChoiceFormatter]
    ) -> Response:
        backend = self._ready()
        if backend.answerer is None:
            raise Unavailable("This node has no model. Set model.name.", code="no_model")
        count = partial(self._count, request.state.body)
        return CompletionResponse(
            parsed, formatter, backend.model, backend.answerer, self.deadlines, count
        )

    def _count(self, body: bytes, job: Job, answer: Answer) -> None:
        self.metrics.count_answer(answer)
        self._traffic.add(job.tenant, answer)
        if self.backend and self.backend.feedback:
            self.backend.feedback.observe(body, job, answer)

    def _specialists(self, tenants: Sequence[str]) -> dict[str, Json]:
        entries = self._ready().specialists()
        return {entry["name"]: entry for entry in entries if entry["tenant"] in tenants}

    def _check_model(self, name: str, tenants: Sequence[str]) -> None:
        model = self._ready().model
        aliased = any(fnmatchcase(name, alias) for alias in self.settings.aliases)
        if not (name == model or aliased or name in self._specialists(tenants)):
            raise NotFound(
                f"This node serves {model}, not {name[:100]!r}. api.aliases adds names for it.",
                param="model",
                code="model_not_found",
            )

    def _describe(self, name: str, specialists: Mapping[str, Json]) -> Json:
        model = {"id": name, "object": "model", "created": self._started, "owned_by": "gnusnode"}
        if entry := specialists.get(name):
            model |= {"created": int(entry["created"]), "parent": self._ready().model}
            model["specialist"] = {"name": name, "version": entry["version"]}
        return model


def _without_other_tenants(status: Json, caller: Caller) -> Json:
    if vtg := status.get("vtg"):
        vtg["by_tenant"] = {name: n for name, n in vtg["by_tenant"].items() if caller.sees(name)}
    if "specialists" in status:
        status["specialists"] = [s for s in status["specialists"] if caller.sees(s["tenant"])]
    for peer in status.get("peers", ()):
        peer["tenants"] = list(filter(caller.sees, peer["tenants"]))
    return status


async def _no_route(request: Request, error: Exception) -> NoReturn:
    route = f"{request.method} {request.scope['path'][:100]}"
    if isinstance(error, HTTPException) and error.headers:
        raise WrongMethod(f"There is no {route}. Use {error.headers['Allow']}.")
    raise NotFound(f"There is no {route}.")
