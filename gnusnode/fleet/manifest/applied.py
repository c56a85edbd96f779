"""The part of the manifest that this device has tried and runs, which it starts with next time."""

from dataclasses import dataclass, field, replace

from gnusnode.base.home import Home, VersionedJsonFile
from gnusnode.base.tenants import LASTING_BYTES
from gnusnode.fleet.manifest.document import MODEL


@dataclass(frozen=True)
class FleetLayer:
    """The settings that lie beneath the device's own."""

    settings: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # a path within the home's `fleet_files`

    def taking(self, key: str, other: "FleetLayer") -> "FleetLayer":
        """With one key as `other` has it."""
        if key == MODEL:
            return replace(self, model=other.model)
        settings = {each: value for each, value in self.settings.items() if each != key}
        if key in other.settings:
            settings[key] = other.settings[key]
        return replace(self, settings=settings)


@dataclass
class Placed:
    """A specialist that the manifest names."""

    tenant: str
    name: str
    asked: str = ""  # the hash that was last asked for and served
    installed: list[str] = field(default_factory=list)  # hashes. Any other is the device's own


@dataclass
class Applied:
    """The contents of `rollout.json`."""

    swarm: str = ""  # of `swarm_mark`. In another swarm, the layer counts for nothing
    number: int = 0  # of the last manifest that took effect in full
    appointments: int = 0  # of the operator's keys, at that time
    layer: FleetLayer = field(default_factory=FleetLayer)
    specialists: list[Placed] = field(default_factory=list)
    trying: str = ""  # the id of a change whose try has not ended
    tries: int = 0


def swarm_mark(name: str, key: bytes) -> str:
    return f"{name} {key[:LASTING_BYTES].hex()}"


def read_applied(home: Home) -> Applied:
    return _record(home).read() or Applied()


def write_applied(home: Home, applied: Applied) -> None:
    _record(home).write(applied)


def _record(home: Home) -> VersionedJsonFile[Applied]:
    return VersionedJsonFile(home.path / "rollout.json", Applied)
