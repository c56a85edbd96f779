"""Who runs a staged change, and when it is called worse than the rest."""

from uuid import uuid4

import numpy as np
import pytest

from gnusnode.fleet.manifest.document import Change, Entry, Manifest, SpecialistFile, Stage
from gnusnode.fleet.status.stages import compare_stages, is_clearly_worse
from gnusnode.swarm.files.chunked_file import FileId

NORTH, SOUTH = Stage("north"), Stage("south")
NEW, OLD = "a" * 64, "b" * 64


def manifest(*entries):
    return Manifest(entries, (), (Change("0" * 16, 7, 0, ""),))


def tally(requests=40, answered=None, **bad):
    counts = {"requests": requests, "answered": requests if answered is None else answered}
    return counts | {"unsure": 0, "cut_off": 0, "failed": 0} | bad


def device(*labels, overridden=(), number=7, orders=None, answers=None, before=None):
    held = []
    if orders:
        held = [{"name": "orders", "tenant": "default", "hash": orders[0], "answers": orders[1]}]
    return {
        "peer_id": uuid4().hex,
        "labels": labels,
        "online": True,
        "revoked": False,
        "manifest": number,
        "rollout": {"overridden": overridden},
        "specialists": held,
        "answers": answers or tally(),
        "answers_before": before,
        "staged": [],
        "faults": [],
    }


def test_each_device_is_listed_with_the_staged_values_that_it_runs():
    key = "api.max_tokens"
    staged = manifest(Entry(key, None, "1"), Entry(key, NORTH, "2"), Entry(key, SOUTH, "3"))
    devices = [device("north"), device("south"), device("north", "south"), device()]
    devices += [device("north", overridden=[key]), device("north", number=6)]
    assert [each["devices"] for each in compare_stages(staged, devices)] == [1, 2]
    north, south = [f"{key}=2 (label north)"], [f"{key}=3 (label south)"]
    assert [each["staged"] for each in devices] == [north, south, south, [], [], []]
    assert not any(each["faults"] for each in devices)


def test_two_bad_stages_do_not_hide_each_other():
    staged = manifest(Entry("api.max_tokens", NORTH, "2"), Entry("api.max_tokens", SOUTH, "3"))
    devices = [device(label, answers=tally(cut_off=40)) for label in ("north", "south")]
    assert [each["worse"] for each in compare_stages(staged, [*devices, device()])] == [True, True]


@pytest.mark.parametrize(
    ("canary", "rest", "fault"),
    [
        (tally(unsure=30), (OLD, tally(unsure=2)), "75% unsure against 5%"),
        (tally(answered=4), (OLD, tally(answered=36)), "90% passed over against 10%"),
        (tally(failed=30), None, "75% failed against 0%"),
        (tally(unsure=30), None, None),  # the bare model never says that it is
        (tally(unsure=2), (OLD, tally(unsure=30)), None),
    ],
)
def test_a_staged_specialist_is_set_beside_its_other_versions(canary, rest, fault):
    file = SpecialistFile("orders", FileId(NEW, 1, NEW), bytes(8), 3, OLD)
    devices = [device("north", orders=(NEW, canary)), device(orders=rest)]
    compare_stages(manifest(Entry("specialist 00 orders", NORTH, specialist=file)), devices)
    said = f"Its stage does worse than the rest: orders v3 (label north), {fault}."
    assert [each["faults"] for each in devices] == [[said] if fault else [], []]


def test_only_devices_that_show_harm_are_faulted_once_with_the_latest_stage_first():
    older = Entry("engine.slots", SOUTH, "2", stamp=1)
    staged = manifest(Entry("api.max_tokens", NORTH, "2", stamp=2), older)
    devices = [device("north", "south", answers=tally(cut_off=40)), device("north")]
    devices += [device("south", answers=tally(0)), device(), device(answers=tally(0))]
    assert [each["rest_devices"] for each in compare_stages(staged, devices)] == [3, 3]
    both = "api.max_tokens=2 (label north) and engine.slots=2 (label south)"
    said = f"Its stage does worse than the rest: {both}, 100% cut off against 0%."
    assert [each["faults"] for each in devices] == [[said], [], [], [], []]


@pytest.mark.parametrize(
    ("stage", "before", "now", "cause"),
    [
        (NORTH, None, tally(4, cut_off=4), "k=2 (label north), 100% cut off or failed"),
        (None, tally(0), tally(5, cut_off=2, failed=2), "80% cut off or failed"),
        (None, tally(200), tally(200, failed=60), "30% failed against 0%"),
        (NORTH, tally(cut_off=38), tally(cut_off=40), None),  # its clients ask for few tokens
        (None, None, tally(cut_off=40), None),
        (NORTH, tally(), tally(2, cut_off=2), None),
    ],
)
def test_a_device_with_no_other_to_compare_is_set_beside_its_past(stage, before, now, cause):
    alone = device("north", answers=now, before=before)
    compare_stages(manifest(Entry("k", stage, "2")), [alone])
    assert alone["faults"] == ([f"It does worse since a change: {cause}."] if cause else [])


def alarms(stage, rest, requests, usual, staged, correlation):
    """The share of 1,000 fleets in which the stage is called worse."""
    random = np.random.default_rng(0)

    def group(size, share):
        spread = 1 / correlation - 1
        shares = random.beta(share * spread, (1 - share) * spread, size)
        counts = np.ceil(random.exponential(requests, size)).astype(int)
        return list(zip(random.binomial(counts, shares).tolist(), counts.tolist(), strict=True))

    found = (is_clearly_worse(group(stage, staged), group(rest, usual)) for _ in range(1000))
    return sum(found) / 1000


@pytest.mark.parametrize(
    "fleet",
    [
        (1, 1, 10, 0.3, 0.3, 0.001),
        (1, 1, 10_000, 0.1, 0.1, 0.01),
        (1, 9, 10_000, 0.1, 0.1, 0.05),
        (15, 135, 1000, 0.1, 0.1, 0.2),
        (15, 135, 5, 0.02, 0.02, 0.01),
    ],
)
def test_devices_that_differ_only_by_chance_raise_no_alarm(fleet):
    assert alarms(*fleet) <= 0.005


def test_harm_is_found():
    assert is_clearly_worse([(5, 5)], [(0, 5)]) and not is_clearly_worse([(2, 2)], [(0, 999)])
    assert not is_clearly_worse([(5, 5)], [(0, 0)])
    assert alarms(15, 135, 200, 0.05, 0.15, 0.02) > 0.95
