"""Checks a change to the manifest, has it signed, and says what it did."""

import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import typer

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import ModelError, SettingError
from gnusnode.cli.client import call, download
from gnusnode.cli.operator import Operator
from gnusnode.cli.progress import progress_bars
from gnusnode.cli.terminal import count, escape_controls
from gnusnode.fleet.manifest import changes, document
from gnusnode.fleet.manifest.document import MAX_VALUE, MODEL, Entry, Manifest, Stage
from gnusnode.fleet.settings import NodeSettings
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import AUTO, ModelSettings
from gnusnode.node.config import check_fleet_settings
from gnusnode.teaching.specialists.card import read_specialist

HANDOVER_S = 5.0  # that a command waits for the hub to fetch a new file
NAMED = 5  # the most devices of a stage that a command names


class ManifestEditor:
    """One command's change, for all devices or for a stage."""

    def __init__(self, operator: Operator, percent: int | None, label: str | None) -> None:
        if percent is not None and label is not None:
            raise SettingError("Give --percent or --label, not both.")
        labels = NodeSettings(labels=(label or "",)).labels
        if label is not None and not labels:
            raise SettingError("--label is empty.")
        self._operator, self._percent, self._label = operator, percent, "".join(labels)
        self._audience = "every device"

    def set(self, assignments: Sequence[str]) -> None:
        settings = {}
        for assignment in assignments:
            key, equals, value = (part.strip() for part in assignment.partition("="))
            if not equals:
                raise SettingError(f"Write KEY=VALUE, as in engine.slots=4, not {assignment!r}.")
            if key == MODEL:
                raise SettingError(f"{MODEL} is set with `gnusnode fleet model NAME|FILE`.")
            if len(value) > MAX_VALUE or not value.isprintable():
                raise SettingError(f"{key} may have up to {MAX_VALUE:,} printable characters.")
            settings[key] = value
        check_fleet_settings(settings, "fleet set")
        stage = self._stage()
        edits = [Entry(key, stage, text=value) for key, value in settings.items()]
        self._amend(edits, "set " + " ".join(map("=".join, settings.items())))

    def unset(self, keys: Sequence[str]) -> None:
        keys = [key.strip() for key in keys]
        present = {each.key for each in self._operator.entries if not each.specialist}
        for key in keys:
            if key not in present:
                listed = ", ".join(sorted(present)) or "nothing"
                raise SettingError(f"The manifest does not set {key}. It sets {listed}.")
        stage = self._stage(removing=True)
        self._amend([Entry(key, stage) for key in keys], "unset " + " ".join(keys))

    def model(self, name: str) -> None:
        if name in (AUTO, "none"):
            raise SettingError(f"Name a model. `gnusnode fleet unset {MODEL}` takes it out.")
        with progress_bars() as progress:
            settings = ModelSettings(name=name, threads=1, context=256, kernels="stock")
            model = load_model(settings, progress=progress, in_place=True)
        model.runtime.close()
        # Devices store it under this name.
        shown = re.sub(r"[^A-Za-z0-9 .:+@_-]", "-", model.name)[-128:].lstrip(" .:+@_-") or "model"
        file = document.ModelFile(shown, self._operator.upload(model.path))
        self._amend([Entry(MODEL, self._stage(), model=file)], f"model {shown}")
        for each in (entry.specialist for entry in self._operator.entries):
            if each and each.model != file.file.hash:
                _say(f"{each.name} was taught on another model, and is not served with this one.")

    def publish(
        self, specialist: str, tenant: str, approve: Callable[[], None] | None = None
    ) -> None:
        """`approve` is called once all is checked, and before anything has changed."""
        tag = self._operator.tag(tenant)
        with tempfile.TemporaryDirectory() as scratch:
            path = self._specialist_file(specialist, tenant, Path(scratch))
            card, _ = read_specialist(path)
            if card is None:
                raise ModelError(f"{path} is a plain LoRA. Run `gnusnode specialist import` first.")
            stage = self._stage()
            given = (each for each in self._operator.entries if stage or not each.stage)
            models = {each.model.file.hash for each in given if each.model}
            if models and card.model not in models:
                raise ModelError(
                    f"{card.name} was taught on another model than the manifest gives these "
                    "devices. Teach it again, or run `gnusnode fleet model` first."
                )
            if approve:
                approve()
            file = document.SpecialistFile(
                card.name, self._operator.upload(path), tag, card.version, card.model
            )
        entry = Entry(document.specialist_key(tag, card.name), stage, specialist=file)
        earlier = self._operator.manifest.versions(entry.key) if self._operator.manifest else ()
        if file not in earlier and any(each.version >= file.version for each in earlier):
            _say(f"Warning: this is a new file, and the history has v{card.version} or later.")
        self._amend([entry], f"publish {card.name} v{card.version}")

    def withdraw(self, name: str, tenant: str) -> None:
        key = document.specialist_key(self._operator.tag(tenant), name)
        if not any(each.key == key for each in self._operator.entries):
            raise SettingError(f"The manifest has no specialist {name!r} of the tenant {tenant}.")
        self._amend([Entry(key, self._stage(removing=True))], f"remove {name}")

    def roll_back(self, to: int | None = None) -> None:
        manifest = changes.roll_back(self._operator.heads, time.time(), to)
        kept = {file for head in self._operator.heads for file in head.files()}
        for file in (each.model or each.specialist for each in manifest.entries):
            if file and file not in kept:
                raise SettingError(
                    f"Devices no longer keep the {file.name} of manifest {to}. Give it out again "
                    "with `gnusnode fleet publish` or `gnusnode fleet model`."
                )
        self._submit(manifest)

    def _specialist_file(self, specialist: str, tenant: str, scratch: Path) -> Path:
        home = self._operator.home
        held = call(home, "specialist/list")["specialists"]
        served = [each["name"] for each in held if each["tenant"] == tenant]
        if specialist in served:
            path = scratch / "specialist.gguf"
            download(home, "specialist/export", {"tenant": tenant, "name": specialist}, path)
            return path
        if (path := Path(specialist)).is_file():
            return path
        raise SettingError(
            f"{specialist!r} is neither a file nor a specialist of the tenant {tenant}, which has "
            f"{', '.join(served) or 'none'} on this node."
        )

    def _stage(self, *, removing: bool = False) -> Stage | None:
        """Says whom it reaches. A percentage is of those that run a model, this one aside."""
        if self._percent in (None, 100) and not self._label:
            return None
        devices = [each for each in self._operator.devices if not each["revoked"]]
        kind, me = "device", self._operator.peer_id
        if self._percent:
            serving = [each for each in devices if each["model"]]
            if others := [each for each in serving if each["peer_id"] != me]:
                devices, kind = others, "other serving device"
            elif serving:
                devices, kind = serving, "serving device"
            stage = document.percent_stage(self._percent, [each["peer_id"] for each in devices])
        else:
            stage = self._label_stage(devices, removing)
        chosen = [each for each in devices if stage.includes(each["peer_id"], each["labels"])]
        self._audience = str(stage) if self._percent else f"the devices with the {stage}"
        _say(
            f"Signing for {stage}: {len(chosen)} of the {count(len(devices), kind)} that this node "
            f"knows, {sum(each['online'] for each in chosen)} of them online."
        )
        if len(chosen) <= NAMED:
            for each in chosen:
                _say(f"  {each['name'] or each['peer_id']}")
        return stage

    def _label_stage(self, devices: Sequence[Json], removing: bool) -> Stage:
        stage = Stage(label=self._label)
        labels = sorted({label for each in devices for label in each["labels"]})
        # A stage whose devices have gone can still be taken out.
        is_left_over = removing and any(each.stage == stage for each in self._operator.entries)
        if self._label not in labels and not is_left_over:
            raise SettingError(
                f"No device has the label {self._label!r}. The fleet's labels are: "
                f"{escape_controls(', '.join(labels)) or 'none'}."
            )
        return stage

    def _amend(self, edits: Sequence[Entry], summary: str) -> None:
        heads = self._operator.heads
        manifest = changes.amend(heads, edits, summary, time.time())
        if len(heads) == 1 and {*manifest.entries} == {*heads[0].entries} and not edits[0].stage:
            _say(f"Manifest {heads[0].number} says that already. Nothing has changed.")
            return
        _check_budget(manifest.entries)
        self._submit(manifest)

    def _submit(self, manifest: Manifest) -> None:
        for line in changes.differences(self._operator.entries, manifest.entries):
            _say(f"This {line}.")
        reply, change = self._operator.submit(manifest), manifest.change
        _say(f"Manifest {change.number}: {change.summary}, for {self._audience}.")
        if reply["refused"]:
            _say(f"This node refused it: {reply['refused']}")
        if not reply["neighbours"]:
            _say("No other device has it yet. Keep this node running until one has.")
        elif any(
            each.model or each.specialist for each in {*manifest.entries} - {*manifest.previous}
        ):
            _say(self._operator.handover(HANDOVER_S))
        _say("`gnusnode fleet status` shows who has it, who is fetching and who refused.")
        for lost in changes.lost(self._operator.heads, self._operator.entries):
            _say(
                f"Note: an earlier change, {lost.number} ({lost.summary}), was overruled by one "
                "that was made without knowing of it. That does not affect this change."
            )


def _check_budget(entries: Sequence[Entry]) -> None:
    """Every device would refuse a model that the manifest's own budget rules out."""
    for_all = {each.key: each for each in entries if each.stage is None}
    model = for_all.get(MODEL, Entry(MODEL)).model
    budget_mb = for_all.get("model.budget_mb", Entry("")).text or ""
    if model and budget_mb.isdecimal() and model.file.size > int(budget_mb) * MB:
        raise SettingError(
            f"{model.name} takes {-(-model.file.size // MB)} MB, and the manifest's "
            f"model.budget_mb would be {budget_mb}."
        )


def _say(line: str) -> None:
    typer.echo(escape_controls(line))
