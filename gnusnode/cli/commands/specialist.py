"""`gnusnode specialist`: list, copy, roll back and remove what a node has been taught."""

import hashlib
import json
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT, MB, Json
from gnusnode.base.errors import BadRequest, GnusError, ModelError
from gnusnode.base.home import Home, refuse_to_replace
from gnusnode.cli.client import Overrides, call, download, find_socket, upload
from gnusnode.cli.commands.feedback import kept_lines
from gnusnode.cli.options import HomeOption, JsonOption, SetOption, TenantOption
from gnusnode.cli.terminal import columns, escape_controls, report_written, say

if TYPE_CHECKING:
    from gnusnode.teaching.specialists.card import Card
    from gnusnode.teaching.specialists.job import TaughtJob

app = typer.Typer(help="Manage what the node has been taught.", no_args_is_help=True)


@app.command("list")
def list_(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show the specialists that the node serves, and the files that it refused."""
    place = Home.find(home)
    listing = call(place, "specialist/list", {}, overrides)
    if find_socket(place) == place.socket:  # Not in `call`: `teach` lists a home that it will make.
        place.require()
    if as_json:
        typer.echo(json.dumps(listing, indent=2))
        return
    if listing["specialists"]:
        heading = ["NAME", "VERSION", "TENANT", "SIZE", "SERVES", "TAUGHT"]
        heading += ("NAMED", "EXACT", "NEAR", "MISSED")
        typer.echo(columns([heading, *map(_row, listing["specialists"])]))
    else:
        typer.echo("No specialists. `gnusnode teach NAME FILE` makes one.")
    for cause in listing["refused"]:
        typer.echo(f"Refused: {escape_controls(cause)}")


@app.command()
def remove(
    name: str,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Delete a specialist, and its previous version."""
    from gnusnode.teaching.feedback import FOLDER
    from gnusnode.teaching.feedback_log import KeptReader

    place, kept = Home.find(home), 0
    call(place, "specialist/remove", {"tenant": tenant, "name": name}, overrides)
    typer.echo(f"Removed {name}.")
    with suppress(GnusError):  # Most tenants keep none.
        lines = kept_lines(place, tenant, overrides, KeptReader())
        kept = sum(line.get("specialist") == name for line in lines)
    if kept:
        folder = place.tenant_folder(FOLDER, tenant).relative_to(place.path)
        say(
            f"Its corrections and unsure answers stay, for teaching it again: {kept}. To erase "
            f"them, with the tenant's others, delete {folder} in the node's home."
        )


@app.command()
def rollback(
    name: str,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Serve a specialist's previous version. A second rollback undoes the first."""
    served = call(
        Home.find(home), "specialist/rollback", {"tenant": tenant, "name": name}, overrides
    )
    typer.echo(f"Now serving {name}, version {served['version']}.")


@app.command()
def export(
    name: str,
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a specialist to a file: a GGUF LoRA that another node can import."""
    place, named = Home.find(home), {"tenant": tenant, "name": name}
    refuse_to_replace(file, unless=lambda path: _is_export(path, place))
    reply = download(place, "specialist/export", named, file, overrides)
    report_written(
        file,
        f"Wrote {name}, version {reply['version']}, to {file}.\n"
        "It is not encrypted, and it can reveal its examples: keep it as you keep them.",
    )


def _is_export(path: Path, home: Home) -> bool:
    """The files that a node serves look the same."""
    from gnusnode.teaching.specialists.card import read_specialist

    served = (home.path / "specialists", home.fleet_files)
    if any(path.resolve().is_relative_to(folder.resolve()) for folder in served):
        return False
    try:
        return read_specialist(path)[0] is not None
    except ModelError:
        return False


@app.command("import")
def import_(
    source: Annotated[Path, typer.Argument(help="An exported file, a GGUF LoRA or a PEFT folder.")],
    name: Annotated[
        str | None, typer.Option(help="Its name here. Default: its own, else the file's.")
    ] = None,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Install a specialist or a LoRA adapter that was made elsewhere."""
    place = Home.find(home)
    with tempfile.TemporaryDirectory() as scratch:
        ready = _with_card(source, name, tenant, place, overrides, Path(scratch))
        try:
            served = install(place, ready, tenant, overrides)
        except GnusError as error:
            raise GnusError(f"Cannot import {source}. {error}") from None
    typer.echo(f"Now serving {served['name']}, version {served['version']}.")
    if not served["families"]:
        typer.echo(f"It answers requests whose `model` is {served['name']}.")


def install(home: Home, path: Path, tenant: str, overrides: Overrides) -> Json:
    """Give the node a specialist's file, and return its entry in the list."""
    with path.open("rb") as file:
        return upload(home, "specialist/import", {"tenant": tenant}, file, overrides)


def read_job(
    home: Home, tenant: str, name: str, overrides: Overrides = ()
) -> tuple["TaughtJob", int, str]:
    """The job that a specialist carries, its version, and a hash of its file."""
    from gnusnode.teaching.specialists.card import read_specialist

    with tempfile.TemporaryDirectory(prefix="gnus-") as folder:
        path = Path(folder, "specialist.gguf")
        download(home, "specialist/export", {"tenant": tenant, "name": name}, path, overrides)
        card, digest = read_specialist(path)[0], hashlib.sha256(path.read_bytes()).hexdigest()
    if card is None or card.job is None:
        raise GnusError(f"{name} does not carry its job, which a table needs. Teach it again.")
    return card.job, card.version, digest


def next_version(home: Home, tenant: str, name: str, overrides: Overrides) -> int:
    named = {"tenant": tenant, "name": name}
    return int(call(home, "specialist/next-version", named, overrides)["version"])


def served_cards(home: Home, tenant: str, overrides: Overrides) -> list["Card"]:
    """The outlines of the tenant's specialists, for `leave_to_owners`."""
    import msgspec

    from gnusnode.teaching.specialists.card import Card

    listing = call(home, "specialist/jobs", {"tenant": tenant}, overrides)
    return msgspec.convert(listing["cards"], list[Card])


def _with_card(
    source: Path, name: str | None, tenant: str, home: Home, overrides: Overrides, scratch: Path
) -> Path:
    """The source itself if it needs no change; else a specialist's file made from it."""
    from gnusnode.inference.model.files.peft import read_peft
    from gnusnode.teaching.specialists.card import (
        NAME,
        NAME_RULE,
        Card,
        read_specialist,
        write_specialist,
    )
    from gnusnode.teaching.specialists.matching import leave_to_owners

    model = call(home, "model/describe", {}, overrides)
    if source.suffix == ".safetensors":
        raise ModelError(
            f"{source} has only an adapter's weights, and its scale is in adapter_config.json. "
            "Import the folder that has both."
        )
    own, weights = (None, None) if source.is_dir() else read_specialist(source)
    if source.is_dir():
        weights = read_peft(source, Path(model["path"]))
    name = name or (own.name if own else source.resolve().name.removesuffix(".gguf"))
    if not re.match(NAME, name):
        raise BadRequest(f"A specialist's name has {NAME_RULE}. {name!r} does not; give --name.")
    version = next_version(home, tenant, name, overrides)
    card = own or Card(name, version, model["fingerprint"], created=int(time.time()))
    card, owners = leave_to_owners(replace(card, name=name), served_cards(home, tenant, overrides))
    if owners:
        typer.echo(
            f"{name} was also taught requests that {' and '.join(owners)} answers, and will not "
            "take them over. To hand them over, remove that first and import this again."
        )
    if card == own:
        return source
    write_specialist(scratch / "specialist.gguf", card, weights)
    return scratch / "specialist.gguf"


def _row(specialist: Json) -> tuple[str, ...]:
    families = specialist["families"]
    return (
        specialist["name"],
        str(specialist["version"]),
        specialist["tenant"],
        f"{specialist['bytes'] / MB:.1f} MB",
        f"{families} {'family' if families == 1 else 'families'}" if families else "by name",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(specialist["created"])),
        *(str(specialist[match]) for match in ("named", "exact", "near", "missed")),
    )
