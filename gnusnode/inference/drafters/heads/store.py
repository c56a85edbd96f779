"""The heads that a node has loaded. A head can memorise text, so each serves one tenant only."""

import hashlib
import shutil
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from weakref import WeakValueDictionary

import structlog

from gnusnode.base.constants import MB, DrafterName, Role
from gnusnode.base.errors import ModelError, explained
from gnusnode.base.home import Home, make_folder, replace_file, set_aside
from gnusnode.inference.drafters.drafter import DraftRequest
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.file_format import MAX_BYTES, DamagedHead, HeadKind, Tensors
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.settings import HeadSettings
from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.llama.gguf_reader import OutputLayer
from gnusnode.inference.model.loading import Model

log = structlog.get_logger()

SHIPPED = Path(__file__).with_name("shipped.safetensors")  # the default model's MTP head


class HeadKey(NamedTuple):
    """The tenant, drafter and role that a head serves. Each key has at most one head."""

    tenant: str
    drafter: HeadKind
    role: Role | None

    @classmethod
    def of(cls, tenant: str, head: Head) -> "HeadKey":
        return cls(tenant, head.label.drafter, head.label.role)

    @property
    def name(self) -> str:
        return f"{self.drafter}.{self.role or 'general'}"


def read_file(path: Path) -> bytes:
    """Enough of a file to load it, or to see that it is too large."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from None


def write_file(path: Path, data: bytes) -> None:
    make_folder(path.parent)
    with explained(f"Cannot write {path}"):
        replace_file(path, data)


class HeadStore:
    """The loaded heads, and their files in the home.

    Any thread may use it. `held` is replaced whole, so the model's thread never waits.
    """

    def __init__(self, home: Home, model: Model, settings: HeadSettings) -> None:
        self.model = model
        self.settings = settings
        self.held: Mapping[HeadKey, Head] = {}
        self.refused: Mapping[Path, str] = {}  # each file's cause
        self.home = home
        # By the specialist's hash. Each lasts as long as its specialist holds it.
        self.of_specialists: WeakValueDictionary[str, Head] = WeakValueDictionary()
        self._changing = threading.Lock()
        self.shipped: Head | None = None  # It learned from nobody's text, so it serves all.
        self.reload()

    @cached_property
    def embeddings(self) -> OutputLayer:
        return OutputLayer(self.model.path)

    @property
    def loaded(self) -> frozenset[DrafterName]:
        # Another thread may add a specialist's head, and only `valuerefs` copies atomically.
        taught = (ref() for ref in self.of_specialists.valuerefs())
        heads = self.shipped, *self.held.values(), *taught
        kinds = {head.label.drafter for head in heads if head}
        if "frozen_micro_mtp" in kinds:
            kinds.add("tiny_causal_tree")
        return frozenset(kinds)

    def choose(self, drafter: HeadKind, draft_request: DraftRequest) -> Head | None:
        """The specialist's head; else the role's or the general one, as the policy prefers.

        A tree grows from an MTP head where it has none of its own.
        """
        taught = self.of_specialists.get(draft_request.topic.specialist)
        if taught and taught.label.denoiser == (drafter == "micro_diffusion"):
            return taught
        own = self.held.get(HeadKey(draft_request.topic.tenant, drafter, draft_request.topic.role))
        general = self.held.get(HeadKey(draft_request.topic.tenant, drafter, None))
        if not (own or general) and drafter == "tiny_causal_tree":
            return self.choose("frozen_micro_mtp", draft_request)
        return (own or general) if draft_request.decisions.head == "role" else (general or own)

    def incumbent(self, head_key: HeadKey) -> Head | None:
        """The head that a new one under this key would take over from."""
        return self.held.get(head_key) or self.held.get(head_key._replace(role=None))

    def rival(self, head_key: HeadKey) -> Head | None:
        """The head that a new one under this key must beat."""
        shipped = None if head_key.drafter == "micro_diffusion" else self.shipped
        return self.incumbent(head_key) or shipped

    def shipped_tensors(self) -> Tensors:
        """For training to start from. Empty where the shipped head is not in use."""
        return file_format.decode(read_file(SHIPPED))[1] if self.shipped else {}

    def path(self, head_key: HeadKey) -> Path:
        return self.home.tenant_folder("heads", head_key.tenant) / f"{head_key.name}.safetensors"

    def parse(self, data: bytes) -> Head:
        """A head that is loaded already is not loaded again."""
        digest = hashlib.sha256(data).hexdigest()
        if known := next((head for head in self.held.values() if head.hash == digest), None):
            return known
        head = Head(data, self.model.fingerprint, self.embeddings)
        trim_heap()  # loading takes several times the memory that a head keeps
        return head

    def fits(self, head_key: HeadKey, size_bytes: int) -> bool:
        return self._fits(self.held, head_key, size_bytes)

    def install(self, tenant: str, data: bytes, *, replace: bool = True) -> HeadKey:
        """Store and load a head. Without `replace`, only if it would take over from none."""
        head = self.parse(data)
        head_key = HeadKey.of(tenant, head)
        with self._changing:
            if not replace and self.incumbent(head_key):
                return head_key
            self._check_room(self.held, head_key, head)
            write_file(self.path(head_key), data)
            self.held = {**self.held, head_key: head}
        return head_key

    def remove(self, head_key: HeadKey, head: Head) -> None:
        """Delete a head, unless another has taken its place."""
        with self._changing:
            if self.held.get(head_key) is head:
                with explained(f"Cannot delete {self.path(head_key)}"):
                    self.path(head_key).unlink(missing_ok=True)
                self.held = {key: each for key, each in self.held.items() if key != head_key}

    def reload(self) -> None:
        """Read the home's files again. One that is refused stays where it is, unless damaged."""
        held: dict[HeadKey, Head] = {}
        refused = {}
        with self._changing:
            try:
                self.shipped = self.shipped or self._load_shipped()
            except ModelError as error:
                refused[SHIPPED] = f"{error}. Install gnusnode again"
                log.warning("head refused", file=str(SHIPPED), cause=refused[SHIPPED])
            for path in sorted((self.home.path / "heads").glob("*/*.safetensors")):
                try:
                    head_key, head = self._load(path)
                    self._check_room(held, head_key, head)
                    held[head_key] = head
                except DamagedHead as error:
                    refused[path] = str(error)
                    set_aside(path, str(error))
                except ModelError as error:
                    refused[path] = str(error)
                    log.warning("head refused", file=str(path), cause=str(error))
            self.held, self.refused = held, refused

    def forget(self, tenant: str) -> None:
        """Delete a tenant's heads, and what training left for it."""
        with self._changing:
            self.held = {
                head_key: head for head_key, head in self.held.items() if head_key.tenant != tenant
            }
            shutil.rmtree(self.home.tenant_folder("heads", tenant), ignore_errors=True)

    def _load_shipped(self) -> Head | None:
        """None for another model, or if the budget allows no heads. It takes none of the budget."""
        data = read_file(SHIPPED)
        label, _ = file_format.decode(data)
        wanted = self.settings.budget_mb and label.model == self.model.fingerprint.hex()
        return self.parse(data) if wanted else None

    def _load(self, path: Path) -> tuple[HeadKey, Head]:
        head = self.parse(read_file(path))
        head_key = HeadKey.of(unquote(path.parent.name), head)
        if path != self.path(head_key):
            raise ModelError(f"its name must be {self.path(head_key)}")
        return head_key, head

    def _fits(self, held: Mapping[HeadKey, Head], head_key: HeadKey, size_bytes: int) -> bool:
        others = sum(head.size_bytes for other, head in held.items() if other != head_key)
        return others + size_bytes <= self.settings.budget_mb * MB

    def _check_room(self, held: Mapping[HeadKey, Head], head_key: HeadKey, head: Head) -> None:
        if not self._fits(held, head_key, head.size_bytes):
            raise ModelError(f"it would exceed heads.budget_mb, which is {self.settings.budget_mb}")
