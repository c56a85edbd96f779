"""How the operator's commands make the next manifest from the last. No I/O."""

import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace

from gnusnode.errors import SettingError
from gnusnode.fleet.manifest.document import (
    MAX_BYTES,
    MAX_ENTRIES,
    MAX_HISTORY,
    MAX_SUMMARY,
    POSITIONS,
    WINDOW,
    Change,
    Entry,
    Manifest,
    Stage,
    position,
)
from gnusnode.swarm.protocol.wire import encode


def percent_stage(percent: int, devices: Collection[str], online: Collection[str] = ()) -> Stage:
    """That share of `devices`, rounded up, and one at least of those that are `online`.

    With no `devices`, each device has that chance.
    """
    if not devices:
        return Stage(percent=percent, below=POSITIONS * percent // 100)
    last = sorted(map(position, devices))[math.ceil(len(devices) * percent / 100) - 1]
    return Stage(percent=percent, below=1 + max(last, min(map(position, online), default=0)))


def edited(entries: Sequence[Entry], edits: Sequence[Entry]) -> tuple[Entry, ...]:
    """An edit for all devices replaces its key's stages. A staged one replaces its like."""
    for edit in edits:
        entries = [each for each in entries if not _replaces(edit, each)]
        if edit.value is not None or any(each.key == edit.key for each in entries):
            entries.append(edit)
    return tuple(entries)


def amend(heads: Sequence[Manifest], edits: Sequence[Entry], summary: str, now: int) -> Manifest:
    """`heads` is the manifest in force, if there is one, and then any that lost to it."""
    before = heads[0].entries if heads else ()
    after = edited(before, edits)
    # A rollout that is widened is still one change, and a rollback undoes all of it.
    previous = heads[0].previous if heads and _widens(heads[0], edits) else before
    return _next(heads, after, previous, summary, edits[0].stage, now)


def roll_back(heads: Sequence[Manifest], now: int) -> Manifest:
    """A second rollback undoes the first."""
    if not heads:
        raise SettingError("The fleet has no manifest, so there is nothing to roll back.")
    last = heads[0]
    return _next(heads, last.previous, last.entries, f"rollback of {last.number}", None, now)


def history(heads: Sequence[Manifest]) -> list[Change]:
    """Every change that `heads` know of, the oldest first. What only the losers have is lost."""
    lost = {each.id: replace(each, lost=True) for head in heads[1:] for each in head.history}
    known = lost | {each.id: each for head in heads[:1] for each in head.history}
    return sorted(known.values(), key=lambda each: (each.number, not each.lost))


def _replaces(edit: Entry, entry: Entry) -> bool:
    if edit.key != entry.key or edit.stage is None:
        return edit.key == entry.key
    return entry.stage is not None and entry.stage.label == edit.stage.label


def _widens(last: Manifest, edits: Sequence[Entry]) -> bool:
    added = {(each.key, each.value) for each in set(last.entries) - set(last.previous)}
    return bool(last.change.stage) and added == {(each.key, each.value) for each in edits}


def _next(
    heads: Sequence[Manifest],
    entries: tuple[Entry, ...],
    previous: tuple[Entry, ...],
    summary: str,
    stage: Stage | None,
    now: int,
) -> Manifest:
    number = heads[0].number + 1 if heads else 1
    if len(summary) > MAX_SUMMARY:
        summary = summary[: MAX_SUMMARY - 3] + "..."
    recent = [each for each in history(heads) if each.number > number - WINDOW]
    change = Change(secrets.token_hex(8), number, now, summary, stage)
    manifest = Manifest(entries, previous, (*recent, change)[-MAX_HISTORY:])
    if len(entries) > MAX_ENTRIES or len(encode(manifest)) > MAX_BYTES:
        raise SettingError(
            f"A manifest has at most {MAX_ENTRIES} entries and {MAX_BYTES:,} bytes. Unset "
            "something, or give a staged value to all devices."
        )
    return manifest
