"""A specialist's file: a standard GGUF LoRA, with a card in its metadata that says what it is.

Its *parts* follow the tensors, where GGUF readers do not look: the sentence encoder, if the output
head needs it, and then the heads. The tensors and each part start on a chunk of the peers' file
transfer. So what two files have in common is the same chunks, and a device fetches it once.
"""

import hashlib
import json
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest, ModelError, explained
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.lora import LoraWeights, read_lora, write_lora
from gnusnode.inference.model.messages import Message, Omitted, Schema, Tool
from gnusnode.inference.model.sentence_encoder import load_encoder
from gnusnode.inference.output_head.head import unpack_head
from gnusnode.teaching.specialists.confidence import ConfidenceCurve
from gnusnode.teaching.specialists.job import TaughtJob

FORMAT = 2  # Format 1 has no `job` and no parts, and always an adapter.
CARD_KEY, CHECKSUM_KEY = "gnusnode.specialist", "gnusnode.checksum"
NAME = r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z"
NAME_RULE = "1 to 64 letters, digits, `-` and `_`, and starts with a letter or a digit"
KEPT_VERSIONS = 8  # a fleet keeps their files, and the home that taught them their examples
MAX_FAMILIES = 1024
MAX_RUNS = 256
MAX_RUN_TOKENS = 128
MIN_ANSWERS = 3  # what fewer answers have is one example's text, and not structure
ALIGNMENT = 1 << 18  # `CHUNK_BYTES` in swarm/files/
_ENCODER = "encoder"
_NGRAM = 3
_NO_ADAPTER = LoraWeights("none", 0.0, {})

_Run = Annotated[tuple[Annotated[int, Meta(ge=0, lt=2**31)], ...], Meta(max_length=MAX_RUN_TOKENS)]


Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Card:
    """What a specialist is for, and how it is served."""

    name: Annotated[str, Meta(pattern=NAME)]
    version: Annotated[int, Meta(ge=1, lt=2**31)]
    model: str  # the fingerprint of the model that it was trained on, in hex
    families: Annotated[tuple[str, ...], Meta(max_length=MAX_FAMILIES)] = ()  # of `family_key`
    omitted: Omitted | None = None  # what it was trained without
    calibration: ConfidenceCurve | None = None
    drafts: Annotated[tuple[_Run, ...], Meta(max_length=MAX_RUNS)] = ()
    head: bytes | None = None  # the file of its own MTP head
    report: Json = field(default_factory=dict)  # how it did on its held-back examples
    # Unix time. Of two specialists for one family, the later one serves it.
    created: Annotated[int, Meta(ge=0, lt=2**35)] = 0
    job: TaughtJob | None = None
    output_head: bytes | None = None  # `OutputHead.to_bytes`
    format: int = FORMAT

    @property
    def needs_encoder(self) -> bool:
        return self.output_head is not None and unpack_head(self.output_head).needs_encoder

    def is_later_stage_of(self, other: "Card") -> bool:
        """One run of `teach` installs twice, and a rollback undoes the whole run."""
        same_run = (self.version, self.created) == (other.version, other.created)
        return same_run and self.report.get("steps", 0) > other.report.get("steps", 0)


@dataclass(frozen=True)
class _PartEntry:
    size: Annotated[int, Meta(ge=1)]
    sha256: str


@dataclass(frozen=True)
class _Contents:
    """What the card's JSON has in place of its parts, in their order in the file."""

    parts: dict[str, _PartEntry] = field(default_factory=dict)


def family_key(
    messages: Sequence[Message], tools: Sequence[Tool], schema: Schema | None
) -> str | None:
    """A hash of the system prompt, schema and tool names; None for a request with none of them.

    It has no key, so that a specialist's file works for any tenant that installs it.
    """
    system = [message.content for message in messages if message.role == "system"]
    marks = [system, schema, sorted(tool.name for tool in tools)]
    if not any(marks):
        return None
    return hashlib.sha256(json.dumps(marks, sort_keys=True).encode()).hexdigest()[:32]


def read_outline(path: Path) -> Card | None:
    """The card of a file that may be damaged, only to know which requests were meant for it."""
    try:
        text = read_header(path).metadata.get(CARD_KEY)
        return outline(msgspec.json.decode(text, type=Card)) if isinstance(text, str) else None
    except (ModelError, OSError, msgspec.DecodeError, RecursionError):
        return None


def outline(card: Card) -> Card:
    """Only what tells its job."""
    names = card.name, card.version, card.model
    return Card(*names, card.families, card.omitted, created=card.created, job=card.job)


def check_name(name: str) -> None:
    if not re.match(NAME, name):
        raise BadRequest(f"A specialist's name has {NAME_RULE}. {name[:100]!r} does not.")


def write_specialist(path: Path, card: Card, weights: LoraWeights | None) -> None:
    weights = weights or _NO_ADAPTER
    heads = {name: data for name, data in vars(card).items() if isinstance(data, bytes) and data}
    parts = {_ENCODER: load_encoder().data, **heads} if card.needs_encoder else heads
    listed = {name: _PartEntry(len(data), _sha256(data)) for name, data in parts.items()}
    text = msgspec.json.encode(vars(card) | dict.fromkeys(heads) | {"parts": listed}).decode()
    write_lora(path, weights, {CARD_KEY: text, CHECKSUM_KEY: _checksum(text, weights)})
    if weights.tensors and path.stat().st_size > 2 * ALIGNMENT:
        start = min(info.offset for info in read_header(path).tensors.values())
        text += " " * (-start % ALIGNMENT)
        write_lora(path, weights, {CARD_KEY: text, CHECKSUM_KEY: _checksum(text, weights)})
    with explained(f"Cannot write {path}", ModelError), path.open("ab") as file:
        for data in parts.values():
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.write(data)


def read_specialist(path: Path) -> tuple[Card | None, LoraWeights | None]:
    """A LoRA that was made elsewhere has no card; a card needs no LoRA. Raises `ModelError`.

    The file's encoder becomes the process's, so serving and refitting need no model from the hub.
    """
    weights, metadata = read_lora(path)
    if not {CARD_KEY, CHECKSUM_KEY} & metadata.keys():
        return None, weights
    text = metadata.get(CARD_KEY, "")
    if metadata.get(CHECKSUM_KEY) != _checksum(text, weights):
        raise ModelError(f"{path} is damaged: its checksum is wrong.")
    try:
        values = msgspec.json.decode(text, type=dict)
        version = values.get("format")
        if version not in range(1, FORMAT + 1):
            raise ModelError(f"{path} has format {version!r}; this gnusnode reads up to {FORMAT}.")
        parts = _read_parts(path, msgspec.json.decode(text, type=_Contents).parts)
        card = msgspec.convert(values | parts, Card, str_keys=True)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"{path} has a card that cannot be read: {error}.") from None
    if card.needs_encoder:
        load_encoder(parts.get(_ENCODER, b""))
    return card, weights if weights.tensors else None


def hash_of(path: Path) -> str:
    """The file's SHA-256, which names one version of a specialist."""
    with explained(f"Cannot read {path}"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_parts(path: Path, listed: dict[str, _PartEntry]) -> dict[str, memoryview]:
    parts = {}
    with explained(f"Cannot read {path}", ModelError), path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        for name, part in reversed(listed.items()):
            what = name.replace("_", " ")
            if part.size > end:
                raise ModelError(f"{path} is damaged: it is too short for its {what}.")
            end = file.seek((end - part.size) // ALIGNMENT * ALIGNMENT)
            # A thread's heap would keep the encoder's 24 MB after they were freed.
            parts[name] = memoryview(mmap.mmap(-1, part.size))
            file.readinto(parts[name])
            if _sha256(parts[name]) != part.sha256:
                raise ModelError(f"{path} is damaged: its {what}'s checksum is wrong.")
    return parts


def _sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(card: str, weights: LoraWeights) -> str:
    """Every format keeps this rule, or older releases would call a newer file damaged."""
    digest = hashlib.sha256(card.encode() + np.float32(weights.alpha).tobytes())
    for name, pair in sorted(weights.tensors.items()):
        digest.update(name.encode())
        for matrix in pair:
            digest.update(matrix.astype("<f2").tobytes())
    return digest.hexdigest()


def recurring_runs(answers: Sequence[Sequence[int]]) -> tuple[Tokens, ...]:
    """A card's `drafts`: the runs in which every trigram occurs in several different answers."""
    distinct = dict.fromkeys(map(tuple, answers))
    counts = Counter(ngram for answer in distinct for ngram in set(_ngrams(answer)))
    runs = [run[:MAX_RUN_TOKENS] for answer in distinct for run in _runs(answer, counts)]
    return tuple(runs[:: -(-len(runs) // MAX_RUNS) or 1])  # evenly, since a file may be sorted


def _ngrams(answer: Tokens) -> list[Tokens]:
    return [answer[at : at + _NGRAM] for at in range(len(answer) - _NGRAM + 1)]


def _runs(answer: Tokens, counts: Counter[Tokens]) -> Iterator[Tokens]:
    run: Tokens = ()
    for ngram in _ngrams(answer):
        if counts[ngram] >= MIN_ANSWERS:
            run = (*run, ngram[-1]) if run else ngram
        elif run:
            yield run
            run = ()
    if run:
        yield run
