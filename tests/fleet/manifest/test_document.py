"""What each of the operator's changes asks of a device."""

from pathlib import Path
from typing import get_args

import pytest

from gnusnode.base.errors import SettingError
from gnusnode.fleet.manifest import document
from gnusnode.fleet.manifest.document import MAX_ENTRIES, Entry, Stage, position
from gnusnode.node.config import entries
from gnusnode.swarm.protocol.identity import Identity

DEVICES = [Identity(bytes([number]) * 32).peer_id for number in range(40)]
NORTH, SOUTH = Stage("north"), Stage("south")


def made(*steps):
    """Each step is a stage and a value of `engine.slots`, or "rollback"."""
    heads = []
    for step in steps:
        if step == "rollback":
            heads = [document.roll_back(heads, 0)]
        else:
            heads = [document.amend(heads, [Entry("engine.slots", *step)], "", 0)]
    return heads[0]


def slots(manifest, *labels, device=DEVICES[0]):
    return manifest.plan(device, labels).settings.get("engine.slots")


def test_stages_by_label_stand_side_by_side_until_a_change_for_all():
    steps = (None, "1"), (NORTH, "2"), (SOUTH, "3")
    assert [slots(made(*steps), label) for label in ("west", "north", "south")] == ["1", "2", "3"]
    assert slots(made(*steps), "north", "south") == "3"
    assert slots(made(*steps, (NORTH, None)), "north") is None
    assert len(made(*steps, (None, "4")).entries) == 1
    assert made(*steps, (None, None)).entries == ()


def test_a_percentage_is_exact_and_a_wider_one_keeps_the_same_devices():
    chosen = set()
    for percent, count in (1, 1), (10, 4), (11, 5), (50, 20), (99, 40):
        manifest = made((document.percent_stage(percent, DEVICES), "2"))
        before, chosen = chosen, {each for each in DEVICES if slots(manifest, device=each)}
        assert len(chosen) == count
        assert before < chosen


def test_a_stage_reaches_a_device_that_is_online_and_few_that_are_unknown():
    first, second, *_ = ordered = sorted(DEVICES, key=position)
    assert document.percent_stage(1, DEVICES, online=ordered[1:]).below == position(second) + 1
    assert document.percent_stage(10, [first]).below == position(first) + 1
    assert document.percent_stage(25, []).below == 2**30


def test_a_rollback_undoes_a_whole_rollout_and_a_second_one_undoes_that():
    tenth, half = (document.percent_stage(percent, DEVICES) for percent in (10, 50))
    steps = (None, "1"), (tenth, "2"), (half, "2"), (None, "2"), "rollback"
    assert {slots(made(*steps), device=each) for each in DEVICES} == {"1"}
    assert {slots(made(*steps, "rollback"), device=each) for each in DEVICES} == {"2"}
    assert made(*steps).number == 5


def test_a_rollback_leaves_an_earlier_stage_of_another_value():
    assert slots(made((NORTH, "2"), (None, "3"), "rollback"), "north") == "2"


def test_a_manifest_past_its_limit_is_not_made():
    with pytest.raises(SettingError, match=f"at most {MAX_ENTRIES} entries"):
        made(*((Stage(f"shop {number}"), str(number)) for number in range(MAX_ENTRIES + 1)))


def test_what_a_manifest_may_set_is_no_path_and_no_free_text():
    kinds = {
        each.name: {each.kind, *get_args(each.kind)} for each in entries() if each.rule.manifest
    }
    assert {name for name in kinds if kinds[name] & {str, Path}} == {
        "api.aliases",
        "model.stop_tokens",
    }
