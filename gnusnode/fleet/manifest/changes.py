"""How the operator's commands make the next manifest, and how concurrent ones merge. No I/O.

Each entry has the stamp of the change that made it, and an edit that unsets a key is kept too. So
manifests that were made without knowledge of each other merge by replaying their edits in order of
stamp, and a change is lost only to a later one of the same key.

`heads` is always the manifest of the highest rank, if there is one, and then the concurrent ones.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gnusnode.base.errors import SettingError
from gnusnode.fleet.manifest.document import (
    MAX_BYTES,
    MAX_ENTRIES,
    MAX_HISTORY,
    MAX_SUMMARY,
    WINDOW,
    Change,
    Entry,
    Manifest,
    Stage,
)
from gnusnode.swarm.protocol.wire import encode


def amend(heads: Sequence[Manifest], edits: Sequence[Entry], summary: str, now: float) -> Manifest:
    last = merged(heads) if heads else None
    # A rollout that is widened is still one change, and a rollback undoes all of it.
    previous = last.previous if last and _widens(last, edits) else None
    return _next(last, edits, summary, edits[0].stage, now, previous)


def roll_back(heads: Sequence[Manifest], now: float, to: int | None = None) -> Manifest:
    """Undo the last change, even if that was a rollback, or else all after manifest `to`."""
    if not heads:
        raise SettingError("The fleet has no manifest, so there is nothing to roll back.")
    last = merged(heads)
    if to is None:
        target, summary = last.previous, f"rollback of {_latest(heads).number}"
    else:
        target, summary = _as_of(last, to), f"rollback to {to}"
    edits = [replace(each, restored=True) for each in _restoring(last.entries, target)]
    return _next(last, edits, summary, None, now)


def merged(heads: Sequence[Manifest]) -> Manifest:
    """What is in force."""
    first, *others = heads
    if not others:
        return first
    edits = [edit for head in others for edit in _edits_unknown_to(first, head)]
    entries, unset = _replay(sorted([*edits, *first.edits], key=lambda each: each.stamp))
    latest = _latest(heads)
    previous, _ = _replay([*entries, *_restoring(latest.entries, latest.previous)])
    known = {change.id: change for head in reversed(heads) for change in head.history}
    known |= {each.id: replace(each, lost=True) for each in lost(heads, entries)}
    history = sorted(known.values(), key=lambda each: (each.number, each.id == first.change.id))
    return Manifest(entries, previous, tuple(history), unset)


def lost(heads: Sequence[Manifest], in_force: Sequence[Entry]) -> list[Change]:
    """The changes that only one head knows of, and that another has overruled."""
    found = []
    for head in heads:
        elsewhere = {each.id for other in heads if other is not head for each in other.history}
        for change in head.history:
            if not elsewhere or change.id in elsewhere or change.lost:
                continue
            if change.stamp and heads[0].change.stamp:
                made = [each for each in head.edits if each.stamp == change.stamp]
                stands = all(_stands(each, in_force) for each in made)
            else:
                stands = head is heads[0]
            if not stands:
                found.append(change)
    return found


def differences(before: Sequence[Entry], after: Sequence[Entry]) -> list[str]:
    """A line for each key that changes, for people."""
    lines = []
    valued = {each.key: each for each in (*after, *before) if each.value is not None}
    for key, entry in valued.items():
        old, new = ([each for each in side if each.key == key] for side in (before, after))
        if old == new:
            continue
        name = entry.specialist.name if entry.specialist else key
        was, will_be = (", ".join(map(_shown, side)) for side in (old, new))
        if old and new:
            lines.append(
                f"changes {name} {was} -> {will_be}" + " (not the same)" * (was == will_be)
            )
        else:
            lines.append(f"adds {name} {will_be}" if new else f"removes {name} {was}")
    return lines


def _shown(entry: Entry) -> str:
    if entry.specialist:
        value = f"v{entry.specialist.version}"
    else:
        value = entry.model.name if entry.model else entry.text or "(unset)"
    return f"{value} for {entry.stage}" if entry.stage else value


def _stands(edit: Entry, in_force: Sequence[Entry]) -> bool:
    if edit.value is not None:
        return edit in in_force
    rivals = (each for each in in_force if each.key == edit.key and each.stage == edit.stage)
    return all(each.value is None for each in rivals)


def _edits_unknown_to(first: Manifest, head: Manifest) -> list[Entry]:
    """What release 0.2.0 made has no stamps, and wins or loses whole."""
    if not first.change.stamp:
        return []
    known = {each.id for each in first.history}
    left_out = {0} | {each.stamp for each in head.history if each.id in known}
    return [each for each in head.edits if each.stamp not in left_out]


def _latest(heads: Sequence[Manifest]) -> Manifest:
    return max(heads, key=lambda each: each.change.stamp) if heads[0].change.stamp else heads[0]


def _replay(edits: Iterable[Entry]) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    """The entries that the edits leave, and the edits that leave no entry."""
    left: list[Entry] = []
    for edit in edits:
        left = [*(each for each in left if not _replaces(edit, each)), edit]
    entries, unset, keys = list[Entry](), list[Entry](), set[str]()
    for each in left:
        if each.value is not None:
            keys.add(each.key)
        (entries if each.key in keys else unset).append(each)
    return tuple(entries), tuple(unset[-MAX_ENTRIES:])


def _replaces(edit: Entry, entry: Entry) -> bool:
    """An edit for all devices replaces its key's stages. A staged one replaces its like."""
    if edit.key != entry.key or edit.stage is None:
        return edit.key == entry.key
    return entry.stage is not None and entry.stage.label == edit.stage.label


def _restoring(entries: Sequence[Entry], target: Sequence[Entry]) -> tuple[Entry, ...]:
    """The edits that turn `entries` into `target`. They touch no key in which the two agree."""
    edits: list[Entry] = []
    for key in dict.fromkeys(each.key for each in (*target, *entries)):
        wanted = [each for each in target if each.key == key]
        if wanted != [each for each in entries if each.key == key]:
            edits += wanted if wanted and wanted[0].stage is None else [Entry(key), *wanted]
    return tuple(edits)


def _as_of(last: Manifest, number: int) -> tuple[Entry, ...]:
    unknown = [each.number for each in last.history if each.undo is None and not each.lost]
    oldest = max(1, last.history[0].number - 1, *unknown)
    if not oldest <= number <= last.number:
        raise SettingError(
            f"--to takes a number from {oldest} to {last.number}. See `gnusnode fleet history`."
        )
    later = [each for each in last.history if each.number > number]
    later.sort(key=lambda each: each.stamp, reverse=True)
    entries, _ = _replay([*last.entries, *(edit for each in later for edit in each.undo or ())])
    return entries


def _widens(last: Manifest, edits: Sequence[Entry]) -> bool:
    added = {(each.key, each.value) for each in set(last.entries) - set(last.previous)}
    return bool(last.change.stage) and added == {(each.key, each.value) for each in edits}


def _next(
    last: Manifest | None,
    edits: Sequence[Entry],
    summary: str,
    stage: Stage | None,
    now: float,
    previous: tuple[Entry, ...] | None = None,
) -> Manifest:
    number, before, history = (last.number + 1, last.entries, last.history) if last else (1, (), ())
    # Above all that it knows of, so a wrong clock decides only between concurrent changes.
    stamp = max(int(now * 1000), 1 + max((each.stamp for each in history), default=0))
    stamped = [replace(each, stamp=stamp) for each in edits]
    entries, unset = _replay([*(last.edits if last else ()), *stamped])
    if len(summary) > MAX_SUMMARY:
        summary = summary[: MAX_SUMMARY - 3] + "..."
    undo = _restoring(entries, before)
    change = Change(secrets.token_hex(8), number, int(now), summary, stage, stamp=stamp, undo=undo)
    recent = [*(each for each in history if each.number > number - WINDOW), change][-MAX_HISTORY:]
    for at in range(len(recent)):
        manifest = Manifest(entries, before if previous is None else previous, tuple(recent), unset)
        if len(entries) <= MAX_ENTRIES and len(encode(manifest)) <= MAX_BYTES:
            return manifest
        recent[at] = replace(recent[at], undo=None)  # `--to` then reaches less far back
    raise SettingError(
        f"A manifest has at most {MAX_ENTRIES} entries and {MAX_BYTES:,} bytes. Unset "
        "something, or give a staged value to all devices."
    )
