"""What a node serves now, as its operator's commands tell it.

They are the only way to the system service, whose settings and files the operator cannot read.
"""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from gnusnode.constants import Json
from gnusnode.errors import ModelError, StorageError
from gnusnode.model.files import cache
from gnusnode.model.progress import Progress
from gnusnode.model.settings import ModelSettings

Send = Callable[[str, Json], Json]


@dataclass(frozen=True)
class Served:
    """A node's model, and one tenant's specialists."""

    settings: ModelSettings  # the node's, but naming files that this process can read
    fingerprint: str
    specialists: Mapping[str, bytes]  # the files, by name
    free_bytes: int  # of `specialists.budget_mb`

    @property
    def model_path(self) -> Path:
        return Path(self.settings.name)


def read_served(send: Send, tenant: str, folder: Path, progress: Progress) -> Served:
    """Files that have to be copied from the node go into `folder`."""
    listing = send("specialist/list", {"tenant": tenant})
    model, template = listing["model"], folder / "template.jinja"
    settings = msgspec.convert(model["settings"] | {"template_file": None}, ModelSettings)
    try:
        path = _own_file(settings.name, model["fingerprint"])
        path = path or _fetch(send, model, folder / "model.gguf", progress)
        if model["settings"]["template_file"]:
            template.write_text(model["template"], encoding="utf-8")
            settings = replace(settings, template_file=template)
    except OSError as error:
        raise StorageError(f"Cannot write in {folder}: {error.strerror}.") from None
    names = [each["name"] for each in listing["specialists"] if each["tenant"] == tenant]
    files = {name: send("specialist/export", {"tenant": tenant, "name": name}) for name in names}
    return Served(
        replace(settings, name=str(path)),
        model["fingerprint"],
        {name: base64.b64decode(reply["data"]) for name, reply in files.items()},
        listing["budget_bytes"] - sum(each["bytes"] for each in listing["specialists"]),
    )


def _own_file(name: str, fingerprint: str) -> Path | None:
    with suppress(ModelError, StorageError, OSError):
        if (path := cache.find(name)) and cache.fingerprint(path).hex() == fingerprint:
            return path.absolute()
    return None


def _fetch(send: Send, model: Json, path: Path, progress: Progress) -> Path:
    with path.open("wb") as file:
        while data := send("specialist/model", {"offset": file.tell()})["data"]:
            file.write(base64.b64decode(data))
            progress("Copying the node's model", file.tell(), model["bytes"])
    if cache.fingerprint(path).hex() != model["fingerprint"]:
        raise ModelError("The node changed its model meanwhile. Run the command again.")
    return path
