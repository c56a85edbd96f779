"""`vtg forget` where nothing can be written."""

import resource
from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.support.graphs import ANSWER, TOPIC, draft, graph_in, teach


@contextmanager
def no_room():
    """Files can be made and deleted, as on a full disk, and none can grow."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.usefixtures("capsys")  # so that the log goes to no file
@pytest.mark.parametrize("room_comes_back", [False, True])
def test_a_tenant_that_is_forgotten_on_a_full_disk_stays_forgotten(tmp_path, room_comes_back):
    graph = graph_in(tmp_path)
    teach(graph)
    teach(graph, topic=replace(TOPIC, tenant="acme"))
    graph.flush()
    with no_room():
        assert graph.forget("acme") > 0
        assert graph.stats().fault
    graph.close() if room_comes_back else graph.release()

    again = graph_in(tmp_path)
    assert again.stats().by_tenant["acme"] == 0 and not again.shares("acme")
    assert (draft(again) == ANSWER) == room_comes_back
    again.forget("acme", refill=True)
    again.close()
    assert graph_in(tmp_path).shares("acme")


def test_a_tenant_stays_forgotten_when_the_list_is_damaged(tmp_path):
    graph = graph_in(tmp_path)
    graph.forget("acme")
    graph.close()
    (listing,) = tmp_path.rglob("forgotten.json")
    listing.write_text("{")
    assert not graph_in(tmp_path).shares("acme")
