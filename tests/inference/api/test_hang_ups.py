"""On a daemon with one slot and one place in its queue."""

import pytest

from tests.support.daemons import eventually
from tests.support.http_clients import CHAT, ENDLESS, HELLO, metric, send_only, user


def load(daemon):
    engine = daemon.status()["engine"]
    return engine["running"], engine["queued"]


def count(daemon, name, **labels):
    return metric(daemon.http.get("/metrics").text, name, **labels)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hello", "word " * 1900], ids=["decode", "prefill"])
def test_a_hang_up_drops_the_work(guarded, prompt, stream):
    answers, hang_ups = (
        count(guarded, "answers_total"),
        count(guarded, "requests_total", status="499"),
    )
    body = ENDLESS | {"messages": user(prompt), "stream": stream}
    with send_only(guarded.socket, body):
        eventually(lambda: load(guarded) == (1, 0))
        with send_only(guarded.socket, body):
            eventually(lambda: load(guarded) == (1, 1))
        eventually(lambda: load(guarded) == (1, 0))
    eventually(lambda: load(guarded) == (0, 0))
    assert count(guarded, "answers_total") == answers
    assert count(guarded, "requests_total", status="499") == hang_ups + 2
    guarded.chat("Hello", max_tokens=1)


def test_beyond_the_queue_comes_429_with_retry_after(guarded):
    with send_only(guarded.socket, ENDLESS):
        eventually(lambda: load(guarded) == (1, 0))
        with send_only(guarded.socket, ENDLESS):
            eventually(lambda: load(guarded) == (1, 1))
            response = guarded.http.post(CHAT, json=HELLO | {"stream": True})
    eventually(lambda: load(guarded) == (0, 0))
    assert response.status_code == 429
    assert int(response.headers["retry-after"]) > 0
