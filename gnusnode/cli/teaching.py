"""What teaching takes from a node, and gives to it.

All of it goes through the node's commands, since the operator may be unable to read the service's
files.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import msgspec

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import GnusError, StorageError
from gnusnode.base.home import Home, write_output
from gnusnode.cli.client import Overrides, call, download, upload
from gnusnode.cli.commands.specialist import next_version, served_cards
from gnusnode.cli.terminal import say
from gnusnode.fleet.manifest.document import SpecialistFile
from gnusnode.inference.model.files import cache, names
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import ModelSettings
from gnusnode.node.node import open_scratch_node
from gnusnode.teaching.specialists.card import Card, read_specialist
from gnusnode.teaching.specialists.taught_folder import Part
from gnusnode.teaching.steps import Served, SpecialistVersion, Teaching
from gnusnode.teaching.taught import TaughtExamples
from gnusnode.teaching.workspace import workspace

MAX_FEATURES = 500 * MB  # A larger cache is not kept.


@dataclass(frozen=True)
class TaughtSpecialist:
    """One specialist of a home, with or without its daemon."""

    home: Home
    tenant: str
    name: str
    overrides: Overrides = ()
    published: SpecialistFile | None = None  # to go on from, in place of the home's version

    @contextmanager
    def teaching(self, deadline: float, progress: Progress) -> Iterator[Teaching]:
        """A version that the run makes must be installed within the block."""
        home = self.home
        listing = call(home, "specialist/list", {"tenant": self.tenant}, self.overrides)
        folder = home.tenant_folder("teaching", self.tenant) / self.name
        with workspace(home, folder, open_scratch_node) as space:
            served = self._served(listing, space.scratch, progress)
            yield Teaching(self.name, space, served, deadline, progress, say)

    def install(self, run: Teaching, version: SpecialistVersion) -> None:
        """With its examples and their features, so that more can be added."""
        assert version.taught and version.features
        path = version.write(run.space.scratch / "final.gguf")
        about = {"tenant": self.tenant, "has_adapter": version.adapter is not None}
        with path.open("rb") as whole:
            digest = upload(self.home, "specialist/import", about, whole, self.overrides)["hash"]

        try:
            self.keep("examples", digest, BytesIO(version.taught.encode()))
        except GnusError as error:
            message = f"{self.name} is installed, but its examples are not kept for --add. {error}"
            raise GnusError(message) from None
        if version.features.stat().st_size <= MAX_FEATURES:
            with suppress(GnusError), version.features.open("rb") as file:  # It is only a cache.
                self.keep("features", digest, file)

    def keep(self, part: Part, digest: str, file: BinaryIO) -> None:
        """Beside the version with that hash, which must be the one that the home holds."""
        arguments = self._named | {"part": part, "hash": digest}
        upload(self.home, "specialist/keep-taught", arguments, file, self.overrides)

    def examples(self, folder: Path, digest: str | None) -> TaughtExamples | None:
        """Of the version with that hash, or else of the home's. None if it lacks them."""
        if data := self._fetch("examples", folder, digest).read_bytes():
            try:
                return TaughtExamples.decode(data, self.name)
            except StorageError as error:
                say(f"Warning: {error}")
        return None

    def _fetch(self, part: Part, folder: Path, digest: str | None = None) -> Path:
        path, arguments = folder / f"earlier.{part}", self._named | {"part": part, "hash": digest}
        download(self.home, "specialist/taught", arguments, path, self.overrides)
        return path

    @property
    def _named(self) -> Json:
        return {"tenant": self.tenant, "name": self.name}

    def _served(self, listing: Json, folder: Path, progress: Progress) -> Served:
        home, overrides = self.home, self.overrides
        model = listing["model"] or call(home, "model/describe", {}, overrides)
        settings = msgspec.convert(model["settings"], ModelSettings, dec_hook=lambda _, p: Path(p))
        path = self._model_file(model, folder, progress)
        if settings.template_file and model.get("template"):
            settings = replace(settings, template_file=folder / "template.jinja")
            write_output(folder / "template.jinja", [model["template"].encode()])
        sizes = {(each["tenant"], each["name"]): each["bytes"] for each in listing["specialists"]}
        is_held = sizes.pop((self.tenant, self.name), None) is not None
        cards = served_cards(home, self.tenant, overrides)
        outline = next((card for card in cards if card.name == self.name), None)
        earlier = self._earlier(outline, folder, is_held=is_held) if outline else None
        if not outline and listing["refused"]:  # Its file may be too damaged to have an outline.
            with suppress(GnusError):
                earlier = self._earlier(Card(self.name, 0, ""), folder, is_held=False)

        def export(name: str) -> Path | None:
            if (self.tenant, name) not in sizes:
                return None
            path = folder / "other.gguf"
            download(home, "specialist/export", self._named | {"name": name}, path, overrides)
            return path

        return Served(
            replace(settings, name=str(path)),
            model["fingerprint"],
            cards,
            earlier,
            next_version(home, self.tenant, self.name, overrides),
            listing["budget_bytes"] - sum(sizes.values()),
            export,
            self._fetch("dropped", folder).read_text().split() if earlier else (),
        )

    def _model_file(self, model: Json, folder: Path, progress: Progress) -> Path:
        """This user's own copy, else the node's, else the hub's."""
        name, fingerprint = model["name"], bytes.fromhex(model["fingerprint"])
        for own in model["settings"]["name"], name, model["path"]:
            with suppress(GnusError, OSError):
                if (path := cache.find(own)) and cache.fingerprint(path) == fingerprint:
                    return path.absolute()
        if model["path"]:
            progress("Copying the node's model", 0, 1)
            download(self.home, "model/export", {}, path := folder / "model.gguf", self.overrides)
        else:  # The name is only the members' word.
            path = cache.resolve(name, progress) if name in names.known() else None
        if path is None or cache.fingerprint(path) != fingerprint:
            raise GnusError(
                f"Cannot get the file of {name} that is served. Teach on a device of it."
            )
        return path

    def _earlier(self, outline: Card, folder: Path, *, is_held: bool) -> SpecialistVersion:
        """Of one that the node has refused, as after a change of model, only the examples count."""
        taught = self.examples(folder, self.published.file.hash if self.published else None)
        if not is_held:
            return SpecialistVersion(replace(outline, model=""), None, taught)
        path = folder / "earlier.gguf"
        if self.published:
            download(self.home, "fleet/download", msgspec.to_builtins(self.published), path)
        else:
            download(self.home, "specialist/export", self._named, path, self.overrides)
        card, adapter = read_specialist(path)
        assert card  # The node holds only files with a card.
        return SpecialistVersion(card, adapter, taught, self._fetch("features", folder))
