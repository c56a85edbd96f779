"""The rules of `files/1`, on a virtual clock."""

from random import Random

import pytest

from gnusnode.swarm.files.schedule import (
    MAX_PIECE,
    MIN_PIECE,
    PATIENCE_S,
    SHARE,
    FetchSchedule,
    Rations,
)

STEP_S = 0.05


def copies_uploaded(devices, chunks, seed, meshed=True):
    """Node 0 holds a file and the others fetch it. Bitmaps are one step old, as on the wire."""
    now, random, every = 0.0, Random(seed), (1 << chunks) - 1
    held, rations = [every] + [0] * devices, [Rations() for _ in range(devices + 1)]
    schedules = {node: FetchSchedule(lambda: now, random) for node in range(1, devices + 1)}
    sources = {
        node: each.recruit([peer for peer in range(devices * meshed + 1) if peer != node], [])
        for node, each in schedules.items()
    }
    uploads = 0
    while min(held) != every:
        now += STEP_S
        assert now < 60
        asks = []
        for node, each in schedules.items():
            for peer in sources[node]:
                each.heard(peer, held[peer], ~rations[peer].used_up)
            asks += [(node, peer, each.choose(peer, every & ~held[node])) for peer in sources[node]]
        for node, peer, ask in asks:
            if ask and rations[peer].grant(*ask):
                held[node] |= 1 << ask[0]
                schedules[node].received(peer)
                uploads += peer == 0
    return uploads / chunks


@pytest.mark.parametrize("chunks", [1, 5, 200])
def test_the_first_holder_uploads_its_share_and_no_more(chunks):
    assert max(copies_uploaded(8, chunks, seed) for seed in range(3)) <= SHARE


def test_devices_that_cannot_reach_each_other_all_get_the_file():
    assert copies_uploaded(8, 20, seed=1, meshed=False) == 8


def test_a_chunk_that_one_source_sits_on_is_asked_of_another():
    now = 0
    schedule = FetchSchedule(lambda: now, Random(1))
    for peer in schedule.recruit(["slow", "quick"], []):
        schedule.heard(peer, held=1, spare=1)
    assert schedule.choose("slow", lacking=1) == (0, False)
    assert schedule.choose("quick", lacking=1) is None
    now = PATIENCE_S
    assert schedule.choose("quick", lacking=1) == (0, False)


def test_a_slow_link_carries_one_chunk_at_a_time_and_a_fast_one_many():
    now = 0
    schedule = FetchSchedule(lambda: now, Random(1))
    peers = schedule.recruit(list("abcdefgh"), [])

    def round_of(seconds):
        nonlocal now
        for peer in peers:
            schedule.heard(peer, held=255, spare=255)
        asked = [
            peer for peer in peers if schedule.takes_turn(peer, 255) and schedule.choose(peer, 255)
        ]
        now += seconds
        for peer in asked:
            schedule.received(peer)
        return len(asked)

    assert [round_of(seconds) for seconds in (1, 1, 25, 25, 25)] == [2, 4, 8, 1, 1]


def test_slow_sources_cannot_keep_a_quick_one_from_its_turn():
    now = 0
    schedule = FetchSchedule(lambda: now, Random(1))
    for peer in schedule.recruit(["slow", "slower", "quick"], []):
        schedule.heard(peer, held=255, spare=255)
    for peer in "slow", "slower":
        assert schedule.takes_turn(peer, 255) and schedule.choose(peer, 255)
    now = 200
    assert not schedule.takes_turn("quick", 255) and schedule.worth_keeping("quick")
    for peer in "slow", "slower":
        schedule.received(peer)
        schedule.heard(peer, held=255, spare=255)
        assert not schedule.takes_turn(peer, 255)
    assert schedule.takes_turn("quick", 255)


@pytest.mark.parametrize(
    ("kbit_s", "piece"), [(8, MIN_PIECE), (48, 8192), (1000, 131_072), (100_000, MAX_PIECE)]
)
def test_pieces_come_to_take_a_second_or_two(kbit_s, piece):
    schedule = FetchSchedule(float, Random(1))
    schedule.recruit(["peer"], [])
    for _ in range(10):
        size = schedule.piece("peer")
        schedule.received_piece("peer", size, size * 8 / 1000 / kbit_s)
    assert schedule.piece("peer") == piece


def test_a_hub_finds_the_one_holder_among_its_devices_without_lingering():
    schedule = FetchSchedule(float, Random(1))
    devices, asked = [str(number) for number in range(500)], []
    for _ in range(62):
        for peer in schedule.recruit(devices, []):
            asked.append(peer)
            schedule.heard(peer, held=0, spare=0)
            assert not schedule.worth_keeping(peer)
            schedule.dismiss(peer)
    assert len({*asked, *schedule.recruit(devices, [])}) == 500


def test_a_useless_source_is_asked_ever_less_often_until_it_rejoins():
    asked_at = []
    now = 0
    schedule = FetchSchedule(lambda: now, Random(1))
    for now in range(3600):
        if schedule.recruit(["empty"], []):
            asked_at.append(now)
            schedule.dismiss("empty")
    assert 10 < len(asked_at) < 25
    schedule.rejoined("empty")
    assert schedule.recruit(["empty"], []) == ["empty"]
