"""What each of the operator's changes asks of a device."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

from gnusnode.base.errors import SettingError
from gnusnode.fleet.manifest import changes, document
from gnusnode.fleet.manifest.document import MAX_ENTRIES, Entry, Stage
from gnusnode.node.config import entries
from gnusnode.swarm.protocol.identity import Identity

DEVICES = [Identity(bytes([number]) * 32).peer_id for number in range(40)]
NORTH, SOUTH = Stage("north"), Stage("south")


def made(*steps):
    """Each step is a stage and a value of `engine.slots`, or "rollback"."""
    heads = []
    for step in steps:
        if step == "rollback":
            heads = [changes.roll_back(heads, 0)]
        else:
            heads = [changes.amend(heads, [Entry("engine.slots", *step)], "", 0)]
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


def change(base, key, value, at, stage=None):
    """Made at that time, on a node whose only manifest is `base`."""
    return changes.amend([base], [Entry(key, stage, value)], f"{key}={value}", at)


def settings(manifest, *labels):
    return manifest.plan(DEVICES[0], labels).settings


def test_concurrent_changes_of_different_keys_all_stand_and_roll_back_one_at_a_time():
    base = made((None, "1"))
    east = change(change(base, "a", "2", 10), "b", "3", 20)
    west = change(base, "engine.slots", None, 30)
    assert settings(changes.merged([east, west])) == {"a": "2", "b": "3"}
    assert not any(each.lost for each in changes.merged([east, west]).history)
    assert settings(changes.roll_back([east, west], 40)) == settings(east)


def test_concurrent_stages_of_one_key_both_stand():
    base = made((None, "1"))
    heads = [change(base, "engine.slots", *each) for each in (("2", 9, NORTH), ("3", 8, SOUTH))]
    assert [slots(changes.merged(heads), label) for label in ("north", "south", "-")] == [*"231"]


@pytest.mark.parametrize("values", [("2", "3"), (None, "3"), ("2", None)])
def test_of_concurrent_changes_of_one_key_the_later_stands_and_the_other_is_named(values):
    base = made((None, "1"))
    earlier = change(change(base, "engine.slots", values[0], 10), "a", "2", 11)
    merged = changes.merged([earlier, change(base, "engine.slots", values[1], 20)])
    assert (slots(merged), settings(merged)["a"]) == (values[1], "2")
    assert [each.summary for each in merged.history if each.lost] == [f"engine.slots={values[0]}"]


def test_a_clock_that_went_back_loses_nothing_that_was_made_knowingly():
    base = change(made((None, "1")), "a", "old", 10**9)
    heads = [change(base, "b", "1", 10**9 + 5), change(base, "a", "new", 7)]
    assert settings(changes.merged(heads))["a"] == "new"


def without_stamps(manifest):
    """As release 0.2.0 makes them."""
    entries = tuple(replace(each, stamp=0) for each in manifest.entries)
    history = tuple(replace(each, stamp=0, undo=None) for each in manifest.history)
    return replace(manifest, entries=entries, history=history, unset=())


def test_a_manifest_without_stamps_wins_or_loses_whole_and_cannot_be_looked_behind():
    base = made((None, "1"))
    old, new = without_stamps(change(base, "a", "2", 10)), change(base, "b", "3", 20)
    for winner, loser in (old, new), (new, old):
        merged = changes.merged([winner, loser])
        assert merged.entries == winner.entries
        assert [each.id for each in merged.history if each.lost] == [loser.change.id]
    later = change(old, "a", "4", 30)
    assert changes.roll_back([later], 40, to=2).entries == old.entries
    with pytest.raises(SettingError, match="from 2 to 3"):
        changes.roll_back([later], 40, to=1)


def test_a_rollback_reaches_any_manifest_in_the_history():
    steps = (None, "1"), (NORTH, "2"), (SOUTH, None), "rollback", (None, None), (SOUTH, "5")
    for number in range(1, len(steps) + 1):
        assert changes.roll_back([made(*steps)], 0, number).entries == made(*steps[:number]).entries


def test_a_long_history_gives_way_to_a_change_that_fits():
    manifest = made(*((None, str(number) * 500) for number in range(10, 42)))
    edits = [Entry(f"key {number}", text="x" * 1000) for number in range(40)]
    history = changes.amend([manifest], edits, "", 0).history
    assert history[0].undo is None and history[-1].undo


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
