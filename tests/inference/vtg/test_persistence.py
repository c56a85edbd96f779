"""The shard on disk, and what can go wrong with it."""

import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import lmdb
import pytest
import trio
from structlog.testing import capture_logs

from gnusnode.base.constants import MB
from gnusnode.base.errors import StorageError
from gnusnode.base.limits import DAY_S
from gnusnode.inference.vtg.edges import EDGE
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.persistence import MAX_STRIKES
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.shard import PAGE
from tests.support.graphs import (
    ANSWER,
    FINGERPRINT,
    TENANTS,
    TOPIC,
    draft,
    graph_in,
    noise,
    published_by,
    receive,
    teach,
    verified,
)


def contents(graph, tenant="default"):
    return graph.stats().answers, sorted(graph.export(tenant)[0][graph.model].tolist())


def filled(folder, answers=10, **settings):
    graph, random = graph_in(folder, **settings), Random(1)
    teach(graph)
    for number in range(answers):
        graph.learn(verified(noise(random), number, prompt=[6]))
        graph.flush()
    graph.close()
    return graph


@contextmanager
def full_disk(room):
    """Files cannot grow past `room` bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("budget_mb", [2, 64], ids=["with checkpoints", "journal only"])
def test_a_restart_restores_every_edge_exactly(tmp_path, budget_mb):
    graph, random = graph_in(tmp_path, budget_mb=budget_mb), Random(2)
    for number in range(40):
        graph.learn(verified([random.randrange(5) for _ in range(150)], number))
        graph.flush()
    graph.close()
    assert contents(graph_in(tmp_path, budget_mb=budget_mb)) == contents(graph)


def test_a_flush_writes_less_than_half_of_the_bytes_of_its_edges(tmp_path):
    graph = graph_in(tmp_path)
    graph.flush()
    for number in range(30):
        graph.learn(verified(noise(Random(number)), number))
    before = graph.stats().written_bytes
    graph.flush()
    edges = 2 * graph.stats().edges  # one for home, and one for peers
    assert 0 < graph.stats().written_bytes - before < edges * EDGE.size / 2.5


@pytest.mark.parametrize("stop", [Graph.close, Graph.release])
def test_only_a_crash_loses_the_shared_edges_that_may_not_leave_yet(tmp_path, stop):
    graph, once = graph_in(tmp_path), noise(Random(1), 30)
    graph.flush()
    teach(graph)
    graph.learn(verified(once, "first", prompt=[6], topic=replace(TOPIC, shared_family="other")))
    graph.flush()
    stop(graph)
    graph = graph_in(tmp_path)
    assert draft(graph, prompt=[6]) == tuple(once)
    graph.learn(verified(once, "second", prompt=[6], topic=replace(TOPIC, shared_family="other")))
    shared = {int(token) for each in published_by(1, graph) for token in each.edges["token"]}
    assert shared == ({*ANSWER, *once} if stop is Graph.close else {*ANSWER})


def test_fragments_and_suspensions_outlast_a_restart(tmp_path):
    author, graph = graph_in(tmp_path / "author"), graph_in(tmp_path)
    teach(author)
    receive(graph, published_by(1, author))
    graph.preferences.accuracy.suspended[bytes(32)] = 5000
    graph.close()
    again = graph_in(tmp_path)
    assert draft(again) == ANSWER
    assert again.stats().quarantined == 1


async def test_the_task_flushes_on_time_and_when_it_is_cancelled(tmp_path):
    graph = graph_in(tmp_path, flush_s=0.05)
    async with trio.open_nursery() as nursery:
        await nursery.start(graph.run)
        teach(graph)
        while graph._local.unsaved:  # noqa: ASYNC110
            await trio.sleep(0.01)
        teach(graph, [7, 8], prompt=[6])
        nursery.cancel_scope.cancel()
    assert contents(graph_in(tmp_path)) == contents(graph)


def test_an_idle_graph_writes_nothing(tmp_path):
    filled(tmp_path, 1)
    graph = graph_in(tmp_path)
    graph.flush()
    graph.close()
    assert graph.stats().written_bytes == 0


LEARNER = """
import pathlib, random, sys
from tests.support.graphs import *
graph = graph_in(pathlib.Path(sys.argv[1]), budget_mb=2)
while True:
    number = graph.stats().answers
    graph.learn(verified(noise(random.Random(number)), number, prompt=[number]))
    graph.flush()
    print(number, flush=True)
"""


def test_a_kill_loses_nothing_that_was_flushed(tmp_path):
    random = Random(3)
    for _ in range(MAX_STRIKES + 1):
        command = [sys.executable, "-c", LEARNER, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as learner:
            flushed = [int(learner.stdout.readline()) for _ in range(random.randint(3, 12))][-1]
            learner.kill()
        graph = graph_in(tmp_path, budget_mb=2)
        assert draft(graph, 100, prompt=[flushed]) == tuple(noise(Random(flushed)))
    assert not (tmp_path / "shard.mdb.damaged").exists()


def test_runs_that_keep_dying_get_a_new_file_with_the_same_edges(tmp_path):
    before = filled(tmp_path, 2)
    (tmp_path / "unclean-stops").write_bytes(b"x" * MAX_STRIKES)
    with (tmp_path / "shard.mdb").open("rb") as old:
        graph_in(tmp_path).close()
        assert old.read() != (tmp_path / "shard.mdb").read_bytes()
    assert not (tmp_path / "unclean-stops").exists()
    assert contents(graph_in(tmp_path)) == contents(before)


def garble(data, random):
    for page in range(2, len(data) // PAGE):
        data[page * PAGE + 10 : page * PAGE + 60] = random.randbytes(50)
    return data


DAMAGE = {
    "emptied": lambda data, random: b"",
    "cut in half": lambda data, random: data[: len(data) // 2],
    "noise": lambda data, random: random.randbytes(len(data)),
    "garbled pages": garble,
    "garbled edges": lambda data, random: data.replace(b"\x78\x01", b"\x78\x02"),  # zlib's header
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_set_aside_and_the_node_goes_on(tmp_path, damage):
    filled(tmp_path, 4)
    path = tmp_path / "shard.mdb"
    broken = DAMAGE[damage](bytearray(path.read_bytes()), Random(4))
    path.write_bytes(broken)
    with capture_logs() as logs:
        graph = graph_in(tmp_path)
    assert logs[0]["file"] == str(path)
    assert (tmp_path / "shard.mdb.damaged").read_bytes() == broken
    assert graph.stats().edges == 0
    teach(graph)
    graph.close()
    assert draft(graph_in(tmp_path)) == ANSWER


def test_a_shard_from_a_newer_version_is_refused_and_left_alone(tmp_path):
    filled(tmp_path, 1)
    path = tmp_path / "shard.mdb"
    with lmdb.open(str(path), subdir=False, lock=False) as env, env.begin(write=True) as txn:
        txn.put(b"format", b"99")
    stored = path.read_bytes()
    with pytest.raises(StorageError, match="format 99, from a newer gnusnode"):
        graph_in(tmp_path)
    assert path.read_bytes() == stored


@pytest.mark.parametrize("room", [0, 45_000], ids=["read-only", "full"])
def test_a_disk_that_takes_no_more_is_reported_and_written_once_it_has_room(tmp_path, room):
    filled(tmp_path, 1)
    graph = graph_in(tmp_path)
    with full_disk(room), capture_logs() as logs:
        for number in range(5):
            graph.learn(verified(noise(Random(number)), prompt=[number]))
            graph.flush()
    assert "cannot write" in graph.stats().fault
    assert logs[0]["event"] == "shard not saved"
    assert draft(graph) == ANSWER
    graph.close()
    assert graph.stats().fault is None
    assert contents(graph_in(tmp_path)) == contents(graph)


def test_a_lower_budget_shrinks_the_file(tmp_path):
    assert filled(tmp_path, 200).stats().bytes > MB
    graph = graph_in(tmp_path, budget_mb=1)
    graph.close()
    assert graph.stats().fault is None
    assert 0 < graph.stats().bytes <= MB


def test_writes_stop_at_the_daily_cap_across_restarts_and_catch_up_later(tmp_path):
    now, random = [0.0], Random(5)

    def start():
        settings = VtgSettings(daily_write_mb=2)
        return Graph(tmp_path, settings, FINGERPRINT, TENANTS, clock=lambda: now[0])

    written = 0
    for _ in range(5):
        graph = start()
        for number in range(15):
            graph.learn(verified(noise(random), number))
            graph.flush()
        written += graph.stats().written_bytes
        assert "daily write cap" in graph.stats().fault
        graph.release()
    assert written < MB
    now[0] += DAY_S
    graph.close()
    assert graph.stats().fault is None
    assert contents(start()) == contents(graph)


def test_forgetting_leaves_no_byte_of_the_tenant_and_all_of_the_others(tmp_path):
    graph, acme = graph_in(tmp_path), replace(TOPIC, tenant="acme")
    teach(graph)
    teach(graph, noise(Random(6)), topic=acme)
    published_by(1, graph, "acme")
    graph.flush()
    states = [edge[0].to_bytes(8, "little") for edge in contents(graph, "acme")[1]]

    def on_disk():
        stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        return sum(state in stored for state in states)

    assert on_disk() > len(states) / 2
    assert graph.forget("acme") == len(states)
    assert on_disk() == 0
    graph.close()
    again = graph_in(tmp_path)
    assert draft(again) == ANSWER
    assert again.shares("default") and not again.shares("acme")
    again.forget("acme", refill=True)
    again.close()
    assert graph_in(tmp_path).shares("acme")
