"""The way from a browser to the page. `tests.system.dashboard` tries the page itself."""

import threading

import httpx2
import pytest

from gnusnode.base.home import Home
from gnusnode.cli.commands.dashboard import DashboardProxy
from tests.support.http_clients import HELLO, chunks_of, content_of


@pytest.fixture
def link(daemon):
    with DashboardProxy(Home(daemon.home), 0) as bridge:
        threading.Thread(target=bridge.serve_forever, args=(0.01,)).start()
        yield bridge.link
        bridge.shutdown()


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
