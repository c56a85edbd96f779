"""The node's HTTP server. It listens before there is a model, so that /health can say so."""

from collections.abc import Mapping
from contextlib import ExitStack

import trio

from gnusnode.base.home import Home
from gnusnode.base.tenants import TenantSettings
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.api.backend import Backend
from gnusnode.inference.api.dispatcher import Dispatcher
from gnusnode.inference.api.http.auth import Authenticator
from gnusnode.inference.api.http.listeners import ConnectionServer, open_port, open_socket
from gnusnode.inference.api.responses.store import ResponseStore
from gnusnode.inference.api.routes import application
from gnusnode.inference.api.settings import ApiSettings

_LAST_WRITE_S = 1


class Server:
    """The listeners and the routes behind them."""

    def __init__(
        self, home: Home, settings: ApiSettings, tenants: Mapping[str, TenantSettings]
    ) -> None:
        self.addresses: list[str] = []  # the socket's path, then the port's URL if there is one
        self._home = home
        self._reloaded = Wakeup()
        self._authenticator = Authenticator(settings, tenants)
        self._dispatcher = Dispatcher(settings)
        self.activity = self._dispatcher.activity
        self._responses = ResponseStore()
        app = application(self._dispatcher, self._responses, lambda: self._authenticator)
        self._http = ConnectionServer(app)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        settings = self._dispatcher.settings
        with ExitStack() as stack:
            listeners = [stack.enter_context(open_socket(self._home, settings))]
            self.addresses = [str(settings.socket or self._home.socket)]
            if settings.port is not None:
                listeners.append(stack.enter_context(open_port(settings.host, settings.port)))
                host, port = listeners[-1].getsockname()[:2]
                self.addresses.append(f"http://{f'[{host}]' if ':' in host else host}:{port}")
            async with trio.open_nursery() as nursery:
                for listener in listeners:
                    nursery.start_soon(self._http.serve, listener)
                nursery.start_soon(self._dispatcher.embedder.run)
                task_status.started()
                await self._write_metrics()

    def serve(self, backend: Backend) -> None:
        """Answer with this from now on. Requests under way keep the backend that they had."""
        self._dispatcher.backend = backend
        self._choose_embedding_model()

    def reload(self, settings: ApiSettings, tenants: Mapping[str, TenantSettings]) -> None:
        """Take new keys, aliases and defaults, or raise and keep the old. Addresses stay."""
        self._authenticator = Authenticator(settings, tenants)
        self._dispatcher.settings = settings
        self._reloaded.set()
        self._choose_embedding_model()

    async def forget(self, tenant: str) -> None:
        """Erase the tenant's stored responses."""
        self._responses.forget(tenant)

    async def drain(self, seconds: float) -> None:
        """Take no more requests. Those that have not finished in time end with an error."""
        self._dispatcher.deadlines.stop_in(seconds)
        with trio.move_on_after(seconds + _LAST_WRITE_S):
            await self._http.finish()

    def _choose_embedding_model(self) -> None:
        dispatcher = self._dispatcher
        if backend := dispatcher.backend:
            dispatcher.embedder.use(dispatcher.settings.embedding_model, backend.defaults.threads)

    async def _write_metrics(self) -> None:
        while True:
            fault = None
            if path := self._dispatcher.settings.metrics_file:
                devices = await self._dispatcher.fleet_for_metrics()
                fault = await self._dispatcher.metrics.write(path, devices)
            self.activity.metrics_fault = fault
            await self._reloaded.wait(self._dispatcher.settings.metrics_file_s)
