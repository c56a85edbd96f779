"""What a manifest holds (protocols/manifest.md), and what it asks of one device. No I/O."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from gnusnode.swarm.files.chunked_file import Digest, FileId
from gnusnode.swarm.membership.operators import Operators
from gnusnode.swarm.protocol.identity import public_key_of
from gnusnode.swarm.protocol.wire import BadPeer, Count, Envelope, Name, Tag, verify
from gnusnode.teaching.specialists.card import KEPT_VERSIONS, NAME

MAX_BYTES = 65_536
MAX_ENTRIES = 128
MAX_VALUE = 1024  # characters
MAX_SUMMARY = 200
MAX_HISTORY = 64  # changes, lost ones included
WINDOW = 32  # manifests that the history goes back
KEPT_MODELS = 2  # for a rollback, with those in use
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
    stamp: Count = field(default=0, compare=False)  # of the change that made it
    restored: bool = field(default=False, compare=False)  # by a rollback

    @property
    def value(self) -> str | ModelFile | SpecialistFile | None:
        return self.model or self.specialist or self.text


Entries = Annotated[tuple[Entry, ...], Meta(max_length=MAX_ENTRIES)]


@dataclass(frozen=True)
class Change:
    """One line of the history."""

    id: ChangeId  # random
    number: Count
    time: Annotated[int, Meta(ge=0, lt=2**35)]  # by the operator's clock, for people
    summary: Annotated[str, Meta(max_length=MAX_SUMMARY)]
    stage: Stage | None = None
    lost: bool = False  # a concurrent change overruled it
    stamp: Count = 0  # orders concurrent changes. Release 0.2.0 gave none
    undo: Annotated[tuple[Entry, ...], Meta(max_length=3 * MAX_ENTRIES)] | None = None  # as edits


@dataclass(frozen=True)
class Plan:
    """What a manifest asks of one device."""

    settings: Mapping[str, str]
    model: ModelFile | None
    specialists: tuple[SpecialistFile, ...]
    dormant: tuple[SpecialistFile, ...]  # taught on another model than `model`
    restored: tuple[SpecialistFile, ...]  # by a rollback


@dataclass(frozen=True)
class Manifest:
    entries: Entries  # a later one beats an earlier one
    previous: Entries  # what a rollback restores
    history: Annotated[tuple[Change, ...], Meta(min_length=1, max_length=MAX_HISTORY)]
    unset: Entries = ()  # the edits that left no entry, which a merge must know of

    @property
    def edits(self) -> tuple[Entry, ...]:
        return self.unset + self.entries

    @property
    def change(self) -> Change:
        """The one that made this manifest."""
        return self.history[-1]

    @property
    def number(self) -> int:
        return self.change.number

    @property
    def _undone(self) -> list[Entry]:
        return [entry for change in reversed(self.history) for entry in change.undo or ()]

    def versions(self, key: str) -> set[SpecialistFile]:
        """All of one specialist that the history shows."""
        entries = *self.entries, *self.previous, *self._undone
        return {each.specialist for each in entries if each.specialist and each.key == key}

    def files(self) -> list[ModelFile | SpecialistFile]:
        """Every file that it or its rollback names, and the latest of those that went before."""
        needed = self.entries + self.previous
        by_key = defaultdict[str, list[ModelFile | SpecialistFile]](list)
        for entry in (*needed, *self._undone):
            file, kept = entry.model or entry.specialist, by_key[entry.key]
            has_room = len(kept) < (KEPT_MODELS if entry.model else KEPT_VERSIONS)
            if file and file not in kept and (has_room or entry in needed):
                kept.append(file)
        return [file for kept in by_key.values() for file in kept]

    def plan(self, peer_id: str, labels: Collection[str]) -> Plan:
        mine = (e for e in self.entries if e.stage is None or e.stage.includes(peer_id, labels))
        last = {entry.key: entry for entry in mine}.values()
        model = next((each.model for each in last if each.model), None)
        named = [each.specialist for each in last if each.specialist]
        dormant = tuple(each for each in named if model and each.model != model.file.hash)
        return Plan(
            {each.key: each.text for each in last if each.text is not None},
            model,
            tuple(each for each in named if each not in dormant),
            dormant,
            tuple(each.specialist for each in last if each.specialist and each.restored),
        )


@dataclass(frozen=True)
class SignedManifest:
    manifest: Manifest
    envelope: Envelope

    @property
    def rank(self) -> tuple[int, bytes]:
        return self.manifest.number, hashlib.sha256(self.envelope.body).digest()


@dataclass(frozen=True)
class Authority:
    """Recognises what one swarm's operator signed."""

    swarm: str
    operators: Operators

    def domain(self, protocol: str = "manifest/1") -> str:
        return f"/gnus/{self.swarm}/{protocol}"

    def check_signer(self, envelope: Envelope) -> None:
        if not self.operators.accepts(envelope):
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


def percent_stage(percent: int, devices: Collection[str]) -> Stage:
    """That share of `devices`, rounded up."""
    last = sorted(map(position, devices))[math.ceil(len(devices) * percent / 100) - 1]
    return Stage(percent=percent, below=last + 1)
