"""The way from a browser to the page, and the page's logic. `tests.system.dashboard` opens it."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from importlib.resources import files

import httpx2
import pytest

from gnusnode.base.home import Home
from gnusnode.cli.commands.dashboard import DashboardProxy
from tests.support.http_clients import HELLO, chunks_of, content_of


@contextmanager
def serving(home):
    with DashboardProxy(Home(home), 0) as bridge:
        threading.Thread(target=bridge.serve_forever, args=(0.01,)).start()
        try:
            yield bridge
        finally:
            bridge.shutdown()


@pytest.fixture
def link(daemon):
    with serving(daemon.home) as bridge:
        yield bridge.link


@pytest.fixture(scope="module")
def browser():
    with httpx2.Client(follow_redirects=True, trust_env=False, timeout=60) as client:
        yield client


def test_the_link_works_once_and_nothing_works_without_it(link, browser):
    assert browser.get(httpx2.URL(link).join("/gnus/v1/status")).status_code == 403
    page = browser.get(link)
    assert "<title>gnusnode</title>" in page.text
    assert "script-src 'self'" in page.headers["content-security-policy"]
    assert browser.get(link).status_code == 403
    assert browser.get(page.url).status_code == 200


def test_the_page_reaches_status_and_answers_but_no_operator_command(link, browser, daemon):
    page = browser.get(link).url
    assert browser.get(page.join("gnus/v1/status")).json()["peer_id"] == daemon.status()["peer_id"]
    assert content_of(
        chunks_of(browser.post(page.join("v1/chat/completions"), json=HELLO | {"stream": True}))
    )
    assert browser.post(page.join("gnus/v1/vtg/stats")).status_code == 404


def in_script(expression, page="http://127.0.0.1/"):
    """Its value under Node.js, among what the page's scripts share."""
    node = shutil.which("node") or pytest.skip("needs Node.js")
    common = (files("gnusnode.inference.api") / "page" / "common.js").read_text()
    script = f"""{common}
        globalThis.location = new URL({json.dumps(page)});
        console.log(JSON.stringify(await ({expression})));
        process.exit();"""
    done = subprocess.run(
        [node, "--input-type=module"], input=script, capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout)


def test_the_filter_ignores_case_and_accents():
    found = [("Café 7", "cafe"), ("Cafe\u0301", "CAFÉ"), ("Tromsø", "tromso"), ("Łódź", "lodz")]
    found += [("Straße", "strasse"), ("İzmir", "izmir"), ("till", "")]
    pairs = json.dumps([*found, ("Café", "cafes"), ("till-1", "till-2")])
    assert in_script(f"{pairs}.map((pair) => contains(...pair))") == [True] * 7 + [False] * 2


def test_the_page_tells_a_dead_node_from_a_frozen_one_and_from_a_lost_dashboard(tmp_path):
    def trouble(page):
        return in_script("read('gnus/v1/status', 1500).catch((error) => error.message)", page)

    with serving(tmp_path) as bridge, socket.socket(socket.AF_UNIX) as frozen:
        address = f"http://127.0.0.1:{bridge.server_port}"
        page = f"{address}/{bridge.session}/"
        assert trouble(page) == "The node is not running."
        frozen.bind(str(Home(tmp_path).socket))
        frozen.listen()
        assert trouble(page) == "The node does not answer."
        assert "lost its dashboard" in trouble(f"{address}/an-earlier-session/")
    assert "lost its dashboard" in trouble(page)
