"""Tenants: the boundary that text never crosses, and the keys that draw it."""

import hashlib
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gnusnode.base.config_field import setting
from gnusnode.base.constants import DEFAULT_TENANT
from gnusnode.base.errors import SettingError, StorageError, explained
from gnusnode.base.home import READ_ONLY, Home, replace_file

KEY_BYTES = 32
# Revocation replaces only a key's second half, so hashes made with the first stay valid.
LASTING_BYTES = 16

Scope = Literal["private", "keyed", "public"]


@dataclass(frozen=True)
class TenantSettings:
    """A `[tenants.NAME]` table."""

    key_file: Path | None = setting(
        None, "A file of 64 hex digits. Its holders share the tenant's graph."
    )
    public: bool = setting(False, "Share this tenant's graph with every peer, with no key.")
    api_key_file: Path | None = setting(None, "A file of the tenant's API keys, one a line.")
    keep_feedback: bool = setting(False, "Keep the corrections that are posted to `/v1/feedback`.")
    keep_below_confidence: float = setting(
        0.0, "Keep requests whose answers have less confidence than this.", 0, 1
    )
    feedback_mb: float = setting(
        16.0, "Disk space for the tenant's kept corrections and requests.", 0.1, 256
    )


@dataclass(frozen=True)
class Tenant:
    """An owner of requests, whose text no other tenant may learn."""

    name: str
    scope: Scope
    key: bytes = field(repr=False)

    @property
    def salt(self) -> bytes:
        """Keys every hash of this tenant's text. Holders of the same key get the same hashes."""
        lasting = self.key[:LASTING_BYTES]
        return hashlib.blake2b(self.name.encode(), key=lasting, digest_size=32).digest()

    def digest(self, purpose: bytes, data: bytes) -> str:
        """A short name for some text that tells outsiders nothing: a family, a conversation."""
        return hashlib.blake2b(data, key=self.salt, person=purpose, digest_size=8).hexdigest()


def read_key(path: Path) -> bytes:
    with explained(f"Cannot read the key file {path}", SettingError):
        text = "".join(path.read_text(encoding="utf-8-sig", errors="replace").split())
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise SettingError(f"{path} must hold 64 hex digits. `gnusnode swarm init` makes a key.")
    return bytes.fromhex(text)


def load_tenants(
    home: Home, settings: Mapping[str, TenantSettings], swarm_key_file: Path | None
) -> dict[str, Tenant]:
    """Every configured tenant, and `default`, whose key is the swarm's unless it has its own."""
    tenants = {}
    for name, given in ({DEFAULT_TENANT: TenantSettings()} | dict(settings)).items():
        key_file = given.key_file or (swarm_key_file if name == DEFAULT_TENANT else None)
        if given.public and given.key_file:
            raise SettingError(f"tenants.{name} is public and has a key_file. Choose one.")
        if given.public:
            tenants[name] = Tenant(name, "public", bytes(KEY_BYTES))
        elif key_file:
            tenants[name] = Tenant(name, "keyed", read_key(key_file))
        else:
            tenants[name] = Tenant(name, "private", _private_key(home))
    return tenants


def _private_key(home: Home) -> bytes:
    path = home.path / "private.key"
    try:
        if not path.exists():
            if READ_ONLY.get():
                return secrets.token_bytes(KEY_BYTES)
            replace_file(path, secrets.token_hex(KEY_BYTES).encode() + b"\n")
        return read_key(path)
    except OSError as error:
        raise StorageError(f"Cannot use {path}: {error.strerror}.") from None
    except SettingError:
        raise StorageError(
            f"The key in {path} is damaged or unreadable. Restore the file, or delete it to start "
            "the graph of each tenant with no key_file afresh."
        ) from None
