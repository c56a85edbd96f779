"""The `node.*` settings."""

import socket
import unicodedata
from dataclasses import dataclass

from gnusnode import __version__
from gnusnode.base.config_field import setting
from gnusnode.base.errors import SettingError
from gnusnode.swarm.protocol.profile import MAX_LABEL_BYTES, MAX_LABELS, MAX_NAME_LENGTH, DeviceInfo


@dataclass(frozen=True)
class NodeSettings:
    """The `[node]` table."""

    name: str = setting("", "What the fleet calls this device. Empty, its host name.")
    labels: tuple[str, ...] = setting((), "Groups that a rollout can be staged by.")

    def __post_init__(self) -> None:
        labels = dict.fromkeys(filter(None, (_clean("labels", each) for each in self.labels)))
        if len(labels) > MAX_LABELS or len("".join(labels).encode()) > MAX_LABEL_BYTES:
            raise SettingError(
                f"node.labels may have {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes in all."
            )
        object.__setattr__(self, "name", _clean("name", self.name))
        object.__setattr__(self, "labels", tuple(labels))

    def device(self) -> DeviceInfo:
        name = self.name or "".join(filter(str.isprintable, socket.gethostname()))
        return DeviceInfo(__version__, name[:MAX_NAME_LENGTH], self.labels)


def normalized(name: str) -> str:
    """One spelling for a name or a label, however its accents and spaces were typed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _clean(key: str, text: str) -> str:
    name = normalized(text)
    controls = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if len(name) > MAX_NAME_LENGTH or controls:
        raise SettingError(
            f"node.{key} cannot be {text[:100]!r}: use up to {MAX_NAME_LENGTH} printable "
            "characters."
        )
    return name
