"""What a manifest holds (protocols/manifest.md), what it asks of one device, and how the operator's
commands make the next one. No I/O.
"""

import hashlib
import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from gnusnode.base.errors import SettingError
from gnusnode.swarm.files.chunked_file import Digest, FileId
from gnusnode.swarm.membership.revocation import lasting_half
from gnusnode.swarm.protocol.identity import public_key_of
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, Tag, encode, verify
from gnusnode.teaching.specialists.card import NAME

MAX_BYTES = 65_536
MAX_ENTRIES = 128
MAX_VALUE = 1024  # characters
MAX_SUMMARY = 200
MAX_HISTORY = 64  # changes, lost ones included
WINDOW = 32  # manifests that the history goes back
POSITIONS = 2**32
MODEL = "model.name"
MODEL_NAME = r"\A[A-Za-z0-9][A-Za-z0-9 .:+@_-]{0,127}\Z"  # safe as a file's name

ChangeId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]


@dataclass(frozen=True)
class Stage:
    """Some of the devices: those with a label, or else those whose `position` is below a bound."""

    label: Annotated[str, Meta(max_length=128)] = ""
    percent: Annotated[int, Meta(ge=0, le=100)] = 0  # for people. `below` decides
    below: Count = 0

    def includes(self, peer_id: str, labels: Collection[str]) -> bool:
        return self.label in labels if self.label else position(peer_id) < self.below

    def __str__(self) -> str:
        return f"label {self.label}" if self.label else f"{self.percent}%"


@dataclass(frozen=True)
class ModelFile:
    name: Annotated[str, Meta(pattern=MODEL_NAME)]
    file: FileId

    @property
    def path(self) -> str:
        """Within the device's folder of the manifest's files."""
        return f"{self.file.hash}/{self.name}.gguf"


@dataclass(frozen=True)
class SpecialistFile:
    name: Annotated[str, Meta(pattern=NAME)]
    file: FileId
    tenant: Tag
    version: Count
    model: Digest  # the fingerprint of the model that it was taught on


@dataclass(frozen=True)
class Entry:
    """The value of one key, for all devices or for a stage. With no value, it unsets the key."""

    key: Name  # a setting's, `MODEL`, or `specialist_key`
    stage: Stage | None = None
    text: Annotated[str, Meta(max_length=MAX_VALUE)] | None = None  # as `--set` takes it
    model: ModelFile | None = None
    specialist: SpecialistFile | None = None

    @property
    def value(self) -> str | ModelFile | SpecialistFile | None:
        return self.model or self.specialist or self.text


Entries = Annotated[tuple[Entry, ...], Meta(max_length=MAX_ENTRIES)]


@dataclass(frozen=True)
class Change:
    """One line of the history."""

    id: ChangeId  # random
    number: Count
    time: Annotated[int, Meta(ge=0, lt=2**35)]  # by the operator's clock. Nothing depends on it
    summary: Annotated[str, Meta(max_length=MAX_SUMMARY)]
    stage: Stage | None = None
    lost: bool = False  # another that was made at the same time won


@dataclass(frozen=True)
class Plan:
    """What a manifest asks of one device."""

    settings: Mapping[str, str]
    model: ModelFile | None
    specialists: tuple[SpecialistFile, ...]


@dataclass(frozen=True)
class Manifest:
    entries: Entries  # a later one beats an earlier one
    previous: Entries  # what a rollback restores
    history: Annotated[tuple[Change, ...], Meta(min_length=1, max_length=MAX_HISTORY)]

    @property
    def change(self) -> Change:
        """The one that made this manifest."""
        return self.history[-1]

    @property
    def number(self) -> int:
        return self.change.number

    def files(self) -> list[ModelFile | SpecialistFile]:
        """Every file that it or its rollback names."""
        named = (each.model or each.specialist for each in self.previous + self.entries)
        return [each for each in named if each]

    def plan(self, peer_id: str, labels: Collection[str]) -> Plan:
        mine = (e for e in self.entries if e.stage is None or e.stage.includes(peer_id, labels))
        last = {entry.key: entry for entry in mine}.values()
        model = next((each.model for each in last if each.model), None)
        specialists = (each.specialist for each in last if each.specialist)
        return Plan(
            {each.key: each.text for each in last if each.text is not None},
            model,
            # One that was taught on another model waits for that model to come back.
            tuple(each for each in specialists if not model or each.model == model.file.hash),
        )


@dataclass(frozen=True)
class SignedManifest:
    manifest: Manifest
    envelope: Envelope

    @property
    def rank(self) -> tuple[int, bytes]:
        """The highest is in force."""
        return self.manifest.number, hashlib.sha256(self.envelope.body).digest()


@dataclass(frozen=True)
class Authority:
    """Recognises what one swarm's operator signed."""

    swarm: str
    lasting: bytes  # the swarm key's stable half

    def domain(self, protocol: str = "manifest/1") -> str:
        return f"/gnus/{self.swarm}/{protocol}"

    def check_signer(self, envelope: Envelope) -> None:
        if lasting_half(envelope.key) != self.lasting:
            raise BadPeer("an order that this swarm's operator did not sign")

    def open(self, envelope: Envelope) -> SignedManifest:
        self.check_signer(envelope)
        manifest = verify(envelope, self.domain(), Manifest, MAX_BYTES)
        if manifest.number != envelope.sequence:
            raise BadPeer("a manifest whose number is not its envelope's")
        return SignedManifest(manifest, envelope)


def specialist_key(tenant: bytes, name: str) -> str:
    return f"specialist {tenant.hex()} {name}"


def position(peer_id: str) -> int:
    """A device's place in every rollout by percent, so a wider one includes a narrower one."""
    return int.from_bytes(hashlib.sha256(public_key_of(peer_id)).digest()[:4], "big")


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
