"""The server on real sockets, in states that a real model cannot be put in at will."""

import grp
import os
import socket
import stat
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest
import trio
from structlog.testing import capture_logs

from gnusnode.base.errors import Busy, SettingError
from gnusnode.base.home import Home
from gnusnode.cli import client
from gnusnode.inference.api.backend import Backend
from gnusnode.inference.api.http import listeners, middleware
from gnusnode.inference.api.model_details import ModelDetails
from gnusnode.inference.api.server import Server
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.chat.job import Delta
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import ModelSettings
from tests.support.apis import OLLAMA_CHAT, RESPONSES, Ask
from tests.support.http_clients import CHAT, HELLO, send_only


class Scripted:
    """An answerer that plays an async generator, and tells when it was entered and left."""

    def __init__(self, script):
        self._script = script
        self.entered, self.left = trio.Event(), trio.Event()

    @asynccontextmanager
    async def answer(self, job):
        events = self._script()
        self.entered.set()
        try:
            yield events
        finally:
            self.left.set()
            await events.aclose()


async def one_word_then_silence():
    yield Delta("Hello", (), ())
    await trio.sleep_forever()


async def a_flood():
    while True:
        yield Delta("x" * 10_000, (), ())


def service(answerer=None, trouble=None):
    return Backend(
        answerer,
        "tiny",
        ModelSettings(),
        status=dict,
        trouble=lambda: trouble,
        fleet=None,
        control={},
        settled=trio.lowlevel.checkpoint,
        recommended=RecommendedSampling(),
        specialists=list,
        assign=lambda job: job,
        feedback=SimpleNamespace(observe=lambda *_: None),
        details=ModelDetails(),
    )


@asynccontextmanager
async def serving(path, answerer=None, **settings):
    home = Home(path)
    server = Server(home, ApiSettings(**settings), {})
    transport = httpx2.AsyncHTTPTransport(uds=str(home.socket))
    async with trio.open_nursery() as nursery:
        await nursery.start(server.run)
        if answerer:
            server.serve(service(answerer))
        async with httpx2.AsyncClient(transport=transport, base_url="http://node") as http:
            yield server, http
        nursery.cancel_scope.cancel()


async def test_health_fails_before_the_model_is_loaded_and_when_it_stalls(tmp_path):
    async with serving(tmp_path) as (server, http):
        assert (await http.get("/health")).status_code == 503
        assert (await http.post(CHAT, json=HELLO)).json()["error"]["code"] == "starting"
        server.serve(service())
        assert (await http.get("/health")).status_code == 200
        assert (await http.post(CHAT, json=HELLO)).json()["error"]["code"] == "no_model"
        server.serve(service(trouble="Decoding has stalled."))
        stalled = await http.get("/health")
        assert stalled.status_code == 503
        assert "stalled" in stalled.text
    assert list(tmp_path.iterdir()) == []


async def test_a_bug_gets_500_and_its_message_reaches_nobody(tmp_path):
    async def crash():
        raise KeyError("a private prompt")
        yield

    with capture_logs() as logs:
        async with serving(tmp_path, Scripted(crash)) as (_, http):
            response = await http.post(CHAT, json=HELLO)
            assert (await http.get("/health")).status_code == 503
    assert response.status_code == 500
    assert "KeyError" in str(logs)
    assert "private" not in str(logs) + response.text


async def test_only_many_different_requests_that_fail_outweigh_a_probe(tmp_path, monkeypatch):
    class Picky:
        """It refuses the probe, and has a bug that all else meets."""

        def answer(self, job):
            raise KeyError() if job.options.learn else Busy("Not now.")

    async def health_after(bodies):
        for body in bodies:
            await http.post(CHAT, json=body)
        return (await http.get("/health")).status_code

    async with serving(tmp_path, Picky()) as (_, http):
        assert await health_after({"messages": n} for n in range(9)) == 200
        assert await health_after([HELLO] * 9) == 200
        assert await health_after(HELLO | {"seed": n} for n in range(9)) == 503
        monkeypatch.setattr("gnusnode.inference.api.health.STREAK_S", 0)
        assert await health_after([]) == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_draining_ends_unfinished_requests_with_an_error(tmp_path, nursery, stream):
    answerer = Scripted(one_word_then_silence)

    async def drain(server):
        await answerer.entered.wait()
        await server.drain(0.05)

    async with serving(tmp_path, answerer) as (server, http):
        nursery.start_soon(drain, server)
        response = await http.post(CHAT, json=HELLO | {"stream": stream})
        assert response.status_code == (200 if stream else 503)
        assert "stopped before" in response.text
        with pytest.raises(httpx2.TransportError):
            await http.get("/health")


@pytest.mark.parametrize(
    ("api", "ending"),
    [
        (CHAT, 'data: {"error":{"message":"The answer was not finished'),
        (RESPONSES, 'data: {"type":"response.failed"'),
        (OLLAMA_CHAT, '{"error":"The answer was not finished'),
    ],
)
async def test_a_stream_that_has_begun_ends_with_its_apis_error(tmp_path, api, ending):
    body = Ask(HELLO["messages"], stream=True, gnus={"deadline_s": 0.05}).body(api)
    async with serving(tmp_path, Scripted(one_word_then_silence)) as (_, http):
        response = await http.post(api, json=body)
    assert "Hello" in response.text
    assert response.text.strip().splitlines()[-1].startswith(ending)


async def test_choices_that_have_not_been_prepared_by_the_deadline_never_are(tmp_path):
    class Slow(Scripted):
        prepared = 0

        @asynccontextmanager
        async def answer(self, job):
            self.prepared += 1
            await trio.to_thread.run_sync(time.sleep, 0.1)
            async with super().answer(job) as events:
                yield events

    answerer = Slow(one_word_then_silence)
    async with serving(tmp_path, answerer) as (_, http):
        response = await http.post(CHAT, json=HELLO | {"n": 16, "gnus": {"deadline_s": 0.05}})
    assert (response.status_code, answerer.prepared) == (504, 1)


async def test_a_client_that_stops_reading_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "STALLED_READER_S", 0.1)
    answerer = Scripted(a_flood)
    async with serving(tmp_path, answerer) as (_, http):
        with send_only(Home(tmp_path).socket, HELLO | {"stream": True}), trio.fail_after(20):
            await answerer.left.wait()
            assert (await http.get("/health")).status_code == 200


async def test_a_client_that_stops_reading_does_not_hold_up_a_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "STALLED_READER_S", 1000)
    answerer = Scripted(a_flood)
    async with serving(tmp_path, answerer):
        stuck = send_only(Home(tmp_path).socket, HELLO | {"stream": True})
        await answerer.entered.wait()
        await trio.testing.wait_all_tasks_blocked(0.05)
    stuck.close()
    assert answerer.left.is_set()


async def test_a_body_that_never_arrives_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(middleware, "UPLOAD_S", 0.05)
    monkeypatch.setattr(middleware, "LINGER_S", 0)
    async with serving(tmp_path), await trio.open_unix_socket(Home(tmp_path).socket) as stream:
        await stream.send_all(
            f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n".encode()
        )
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 408")


async def test_connections_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "MAX_CONNECTIONS", 1)
    async with serving(tmp_path) as (_, http):
        await http.get("/metrics")
        async with await trio.open_unix_socket(Home(tmp_path).socket) as extra:
            assert await extra.receive_some() == b""
        assert (await http.get("/metrics")).status_code == 200


async def test_a_connection_that_its_client_closed_frees_its_place_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(listeners, "MAX_CONNECTIONS", 3)
    async with serving(tmp_path, Scripted(a_flood)):
        for _ in range(10):
            assert await trio.to_thread.run_sync(client.get, Home(tmp_path), "/health")
            await trio.testing.wait_all_tasks_blocked()


async def test_a_home_too_deep_for_a_socket_address_still_works(tmp_path):
    home = Home(tmp_path / ("deep" * 40))
    home.path.mkdir()
    async with serving(home.path, Scripted(a_flood)):
        assert await trio.to_thread.run_sync(client.get, home, "/health") == {"status": "ok"}


async def test_a_socket_for_a_group_lies_outside_the_home_which_links_it(tmp_path):
    path, group = tmp_path / "shared.sock", grp.getgrgid(os.getgid()).gr_name
    async with serving(tmp_path, socket=path, group=group) as (_, http):
        assert stat.S_IMODE(path.stat().st_mode) == 0o660
        assert (await http.get("/metrics")).status_code == 200


async def test_a_dead_socket_is_replaced_and_a_live_one_is_not(tmp_path):
    home = Home(tmp_path)
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(home.socket))
    async with serving(tmp_path) as (_, http):
        with pytest.raises(SettingError, match="Another server"):
            await Server(home, ApiSettings(), {}).run()
        assert (await http.get("/metrics")).status_code == 200


async def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = ApiSettings(port=taken.getsockname()[1])
        with pytest.raises(SettingError, match=f"api.port {settings.port}"):
            await Server(Home(tmp_path), settings, {}).run()
