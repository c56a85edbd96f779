"""A head as a safetensors file. Nothing in one is trusted, and nothing in one is ever run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Meta
from numpy.typing import NDArray

from gnusnode.base.constants import MB, Role
from gnusnode.base.errors import ModelError
from gnusnode.inference.drafters.heads.architecture import HeadShape, matrices, tables

FORMAT = 1
MAX_BYTES = 20 * MB
MAX_WEIGHT = 250  # far above what training gives, and too small to overflow a guess

HeadKind = Literal["frozen_micro_mtp", "tiny_causal_tree", "micro_diffusion"]
KINDS: tuple[HeadKind, ...] = get_args(HeadKind)
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Tensors = Mapping[str, NDArray[Any]]


class DamagedHead(ModelError):
    """A head file that no node can use, whatever its model or release."""


@dataclass(frozen=True)
class HeadMetadata:
    """The label of a head file: which drafter, role and model it is for, and its shape."""

    drafter: HeadKind
    role: Role | None  # None for a general head
    model: Digest  # the fingerprint
    shape: HeadShape

    @property
    def denoiser(self) -> bool:
        return self.drafter == "micro_diffusion"


def layout(label: HeadMetadata) -> dict[str, tuple[int, ...]]:
    """Every tensor of a head. `shortlist` is int32, and the rest float16."""
    shape = label.shape
    fixed = {
        "shortlist": (shape.shortlist,),
        "word.mean": (shape.hidden,),
        "word.basis": (shape.hidden, shape.rank),
        "hidden.mean": (shape.hidden,),
        "hidden.scale": (shape.hidden,),
        "calibration": (2,),  # slope and offset, in log-odds
    }
    return fixed | matrices(shape, label.denoiser) | tables(shape, label.denoiser)


def encode(label: HeadMetadata, tensors: Tensors) -> bytes:
    stored = {name: np.ascontiguousarray(tensors[name], _dtype(name)) for name in layout(label)}
    text = msgspec.json.encode(label).decode()
    # One entry, since the library writes several in any order, and the bytes name the head.
    entry = f"{FORMAT} {_checksum(text, stored)} {text}"
    return safetensors.numpy.save(stored, {"gnusnode": entry})


def decode(data: bytes) -> tuple[HeadMetadata, Tensors]:
    """Raises `ModelError`, whose message completes "NAME is refused: "."""
    if len(data) > MAX_BYTES:
        raise ModelError(f"it is larger than {MAX_BYTES // MB} MB")
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        raise DamagedHead("it is not a whole safetensors file of 16-bit weights") from None
    checksum, text = _entry(data)
    if checksum != _checksum(text, tensors):
        raise DamagedHead("it is damaged, for its checksum is wrong")
    try:
        label = msgspec.json.decode(text, type=HeadMetadata)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"its label is wrong: {ascii(str(error))[1:-1][:200]}") from None
    _check(tensors, layout(label))
    return label, tensors


def _entry(data: bytes) -> tuple[str, str]:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    try:
        version, checksum, text = header["__metadata__"]["gnusnode"].split(" ", 2)
        if int(version) != FORMAT:
            raise ModelError(f"it has format {int(version)}, and this gnusnode reads {FORMAT}")
    except (KeyError, TypeError, ValueError):
        raise ModelError("it is not a gnusnode head") from None
    return checksum, text


def _check(tensors: Tensors, expected: Mapping[str, tuple[int, ...]]) -> None:
    if tensors.keys() != expected.keys():
        raise ModelError("its tensors are not those that its label calls for")
    for name, tensor in tensors.items():
        if tensor.shape != expected[name] or tensor.dtype != _dtype(name):
            raise ModelError(f"its tensor {name} has the wrong shape or type")
        if name != "shortlist" and not np.abs(tensor).max() <= MAX_WEIGHT:
            raise ModelError(f"its tensor {name} holds a weight beyond {MAX_WEIGHT}")


def _checksum(label: str, tensors: Tensors) -> str:
    digest = hashlib.sha256(label.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def _dtype(name: str) -> type[np.generic]:
    return np.int32 if name == "shortlist" else np.float16
