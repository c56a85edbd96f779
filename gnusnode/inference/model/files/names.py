"""What a model's name stands for: a source, and the precision that it is converted to."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gnusnode.base.errors import ModelError

# Not raised when the converter changes: a cached model keeps its fingerprint until it is removed.
_KEY_VERSION = 1
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)

TensorType = Literal["F16", "Q8_0", "Q5_0", "Q4_0"]


@dataclass(frozen=True)
class Recipe:
    """The tensor types of one precision. Its `repr` is part of every cache key."""

    layers: TensorType
    embeddings: TensorType  # the output layer too
    spared: tuple[str, ...] = ()  # kinds of matrix in the layers that are kept at Q8_0

    def type_of(self, tensor: str) -> TensorType:
        """The type for a matrix with a GGUF name, such as `blk.3.attn_v.weight`."""
        if not tensor.startswith("blk."):
            return self.embeddings
        return "Q8_0" if tensor.split(".")[2] in self.spared else self.layers


PRECISIONS = {
    "f16": Recipe("F16", "F16"),
    "q8_0": Recipe("Q8_0", "Q8_0"),
    "q5_0_l": Recipe("Q5_0", "Q8_0", spared=("attn_k", "attn_v", "ffn_down")),
    "q5_0_m": Recipe("Q5_0", "Q8_0", spared=("attn_k", "attn_v")),
    "q5_0": Recipe("Q5_0", "Q8_0"),
    "q4_0": Recipe("Q4_0", "Q8_0"),
}
DEFAULT_PRECISION = "q5_0_m"


@dataclass(frozen=True)
class Folder:
    """A transformers checkpoint on this machine."""

    path: Path
    variant: str

    def identity(self) -> str:
        files = [(file.name, file.stat()) for file in sorted(self.path.iterdir()) if file.is_file()]
        stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in files]
        return f"{self.path} {stamps}"


@dataclass(frozen=True)
class Repository:
    """A checkpoint or some GGUF files on the hub."""

    id: str
    revision: str | None
    variant: str | None  # a precision, or a part of a GGUF file's name

    def identity(self) -> str:
        return f"{self.id}@{self.revision}"


EMBEDDING_MODEL = "all-minilm"
# A known name always gives the same bytes, which fleets, heads and specialists are bound to.
KNOWN = {
    "granite-4.0-350m": Repository(
        "ibm-granite/granite-4.0-350m", "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2", "q5_0_m"
    ),
    "smollm2-360m": Repository(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951", "q5_0_m"
    ),
    "smollm2-135m": Repository(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", "q5_0_m"
    ),
    EMBEDDING_MODEL: Repository(
        "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", "f16"
    ),
}


def parse(name: str) -> Path | Folder | Repository:
    """A known name comes first, then what is on disk, then the hub."""
    base, variant = _split_variant(name)
    if base in KNOWN:
        return replace(KNOWN[base], variant=precision(variant or KNOWN[base].variant))
    path = Path(base).expanduser().absolute()
    if base and path.is_dir():
        return Folder(path, precision(variant))
    if path.is_file():
        if variant:
            raise ModelError(f"{base} is used as it is, so it takes no ':{variant}'.")
        return path
    if base.endswith(".gguf"):
        raise ModelError(f"There is no file {base}. On the hub, write OWNER/REPOSITORY:FILE.")
    if match := _HUB_ID.fullmatch(base):
        return Repository(match["repository"], match["revision"], variant)
    raise ModelError(
        f"{name!r} is not a file, a folder, a hub id (OWNER/REPOSITORY) or one of "
        f"{', '.join(KNOWN)}."
    )


def known() -> dict[str, Repository]:
    """Every known name, with each precision and then with none."""
    exact = {
        f"{name}:{variant}": replace(source, variant=variant)
        for name, source in KNOWN.items()
        for variant in PRECISIONS
    }
    return exact | KNOWN


def locate(name: str, folder: Path) -> str:
    """The name as an absolute path, if it is a relative one that exists in `folder`."""
    base, _ = _split_variant(name)
    with suppress(OSError):  # a name may be too long for a path
        if base and base not in KNOWN and any((folder / each).exists() for each in (name, base)):
            return str(folder / name)
    return name


def _split_variant(name: str) -> tuple[str, str | None]:
    base, colon, variant = name.rpartition(":")
    return (base, variant.lower()) if colon and not Path(name).exists() else (name, None)


def precision(variant: str | None) -> str:
    """The precision that a variant of a checkpoint asks for."""
    if variant and variant not in PRECISIONS:
        raise ModelError(f"The precision {variant!r} is not one of {', '.join(PRECISIONS)}.")
    return variant or DEFAULT_PRECISION


def cache_key(source: Folder | Repository) -> str:
    """The name of a source's file in the cache, which no upgrade may change."""
    recipe = PRECISIONS.get(source.variant or DEFAULT_PRECISION)
    identity = f"{source.identity()} {source.variant} {recipe} {_KEY_VERSION}"
    label = source.path.name if isinstance(source, Folder) else source.id.partition("/")[2]
    digest = hashlib.sha256(identity.encode(errors="surrogateescape")).hexdigest()
    return f"{label[:60].replace('.', '_')}-{digest[:12]}"
