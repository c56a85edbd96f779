"""A bug in anything that only speeds answers up costs time, and is seen."""

import re
import sys
from contextlib import closing, contextmanager
from random import Random

import numpy as np
import pytest
from structlog.testing import capture_logs

from gnusnode.base import failures
from gnusnode.inference.vtg.peers.fragment import SHARED_EDGES, Fragment, digest_of
from gnusnode.inference.vtg.states import SharedStates
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.sync.messages import sign_label
from tests.support.breakable_node import ESSENTIAL, PARTS, SECRET, name_of
from tests.support.daemons import LOOPBACK, Daemon, eventually, gnusnode
from tests.support.graph_rig import TENANTS
from tests.support.graphs import TOPIC, graph_in, identity, random_fragment, receive
from tests.support.hosts import KEY
from tests.support.http_clients import CHAT, HELLO

ASKED = "Repeat exactly: one two three, one two three."


class BreakableDaemon(Daemon):
    program = (sys.executable, "-m", "tests.support.breakable_node")

    @contextmanager
    def broken(self, *functions):
        switch = self.home / "broken"
        switch.write_text(" ".join(name_of(*function) for function in functions))
        try:
            yield
        finally:
            switch.write_text("")

    def failures(self, part):
        counted = re.search(rf'errors_total{{part="{part}"}} (\d+)', self.http.get("/metrics").text)
        return int(counted[1]) if counted else 0


def edge_that_every_answer_meets(model):
    """A fragment with one edge, from the broadest state of an answer's start."""
    *_, state = SharedStates(TENANTS["default"].salt, model, TOPIC, 0).before([], 0)
    edges = np.array([(int.from_bytes(state, "little"), 100, 2, 0, 0)], SHARED_EDGES)
    like = random_fragment(Random(0), identity(1), length=1, model=model)
    label = like.label._replace(digest=digest_of(edges))
    return Fragment.of(label, sign_label(identity(1), Keys(TENANTS).tag("default"), label), edges)


@pytest.fixture(scope="module")
def pair(new_home, model):
    """Two nodes of one swarm that have answered nothing. The first can be broken.

    It starts with exactly one edge from a peer, which once failed every request.
    """
    home = new_home()
    with closing(graph_in(home / "vtg", model.fingerprint, TENANTS)) as graph:
        receive(graph, [edge_that_every_answer_meets(graph.model)])
    (home / "broken").touch()
    (home / "swarm.key").write_text(KEY.hex())
    keyed = {"swarm.key_file": home / "swarm.key"}
    settings = keyed | {"vtg.flush_s": 1, "policy.generation_s": 2}
    env = {"BROKEN": str(home / "broken")}
    with (
        BreakableDaemon(home, settings, "--listen", LOOPBACK, env=env) as first,
        Daemon(new_home(), keyed, "--bootstrap", first.address) as second,
    ):
        eventually(lambda: first.status()["peers"] and second.status()["peers"])
        yield first, second


def text_of(daemon, prompt=ASKED, **fields):
    return daemon.chat(prompt, max_tokens=10, **fields)["choices"][0]["message"]["content"]


def test_a_fresh_node_answers_after_its_peers_first_few_edges(pair):
    first, second = pair
    assert first.status()["vtg"]["heard_edges"] == 1
    first.chat("Repeat exactly: the quick brown fox jumps over the lazy dog.")
    first.chat("Repeat exactly: Good morning to you all.")
    eventually(lambda: "last_sync_timestamp_seconds 0.0" not in second.http.get("/metrics").text)
    assert text_of(second, "Say hello.") == text_of(first, "Say hello.")
    assert "Internal error" not in str([node.status()["faults"] for node in pair])


@pytest.fixture(scope="module")
def plain(pair):
    return text_of(pair[1], gnus={"speculation": "off", "learn": False})


@pytest.mark.parametrize("function", PARTS, ids=lambda function: name_of(*function))
def test_the_answer_is_the_same_and_the_status_has_a_fault(pair, plain, function):
    node, part = pair[0], PARTS[function]
    before = node.failures(part)
    with node.broken(function):
        assert text_of(node) == plain
        eventually(lambda: node.failures(part) > before, 20)
        assert node.http.get("/health").status_code == 200
    assert any(f"error in {part} within the last minute" in f for f in node.status()["faults"])
    assert SECRET not in node.log + str(node.status())


def test_with_everything_broken_the_answer_is_given_and_both_screens_say_so(pair, plain):
    node, other = pair
    with node.broken(*PARTS):
        assert text_of(node) == plain
    assert "Internal error in" in gnusnode("status", "--home", node.home).stdout
    assert "Internal error in" in gnusnode("fleet", "status", "--home", other.home).stdout


def test_health_fails_while_no_answer_can_be_given_and_recovers_with_no_request(pair):
    node = pair[0]
    with node.broken(ESSENTIAL):
        assert node.http.post(CHAT, json=HELLO | {"max_tokens": 2}).status_code == 500
        eventually(lambda: node.http.get("/health").status_code == 503, 20)
        assert "internal errors" in node.http.get("/health").text
    eventually(lambda: node.http.get("/health").status_code == 200, 20)


def test_a_fault_shows_its_age_and_goes_and_the_log_is_not_flooded(monkeypatch, failed):
    now = [1000.0]
    monkeypatch.setattr(failures.time, "monotonic", lambda: now[0])
    with capture_logs() as logs:
        for _ in range(100):
            with failures.contain("the graph"):
                raise KeyError(SECRET)
    assert (failed(), len(logs)) == ({"the graph": 100}, 1)
    assert "last minute: KeyError at tests/test_failures.py" in next(failures.describe())
    now[0] += 61
    assert "last hour" in next(failures.describe())
    now[0] += 3600
    assert not list(failures.describe())
