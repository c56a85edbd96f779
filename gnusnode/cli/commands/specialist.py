"""`gnusnode specialist`: list, copy, roll back and remove what a node has been taught."""

import base64
import json
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gnusnode.cli.client import NoNode, Sender, call, refuse_if_service_stopped, upload
from gnusnode.cli.options import HomeOption, JsonOption, SetOption
from gnusnode.cli.terminal import columns, escape_controls
from gnusnode.constants import DEFAULT_TENANT, MB, Json
from gnusnode.errors import BadRequest, GnusError, StorageError
from gnusnode.home import Home, replace_file

app = typer.Typer(help="Manage what the node has been taught.", no_args_is_help=True)

TenantOption = Annotated[str, typer.Option("--tenant", help="Whose specialist.")]


@app.command("list")
def list_(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show the specialists that the node serves, and the files that it refused."""
    with node(Home.find(home), overrides) as send:
        listing = send("specialist/list", {})
    if as_json:
        typer.echo(json.dumps(listing, indent=2))
        return
    if listing["specialists"]:
        heading = ("NAME", "VERSION", "TENANT", "SIZE", "SERVES", "TAUGHT")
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
    with node(Home.find(home), overrides) as send:
        send("specialist/remove", {"tenant": tenant, "name": name})
    typer.echo(f"Removed {name}.")


@app.command()
def rollback(
    name: str,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Serve a specialist's previous version. A second rollback undoes the first."""
    with node(Home.find(home), overrides) as send:
        served = send("specialist/rollback", {"tenant": tenant, "name": name})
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
    with node(Home.find(home), overrides) as send:
        reply = send("specialist/export", {"tenant": tenant, "name": name})
    try:
        replace_file(file, base64.b64decode(reply["data"]))
    except OSError as error:
        raise StorageError(f"Cannot write {file}: {error.strerror}.") from None
    typer.echo(f"Wrote {name}, version {reply['version']}, to {file}.")
    typer.echo("It is not encrypted, and it can reveal its examples: keep it as you keep them.")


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
    with node(Home.find(home), overrides) as send, tempfile.TemporaryDirectory() as scratch:
        ready = _with_card(source, name, send, tenant, Path(scratch))
        try:
            served = install(send, ready, tenant)
        except GnusError as error:
            raise GnusError(f"Cannot import {source}. {error}") from None
    typer.echo(f"Now serving {served['name']}, version {served['version']}.")
    if not served["families"]:
        typer.echo(f"It answers requests whose `model` is {served['name']}.")


def install(send: Sender, path: Path, tenant: str) -> Json:
    """Give the node a specialist's file, and return its entry in the list."""
    return upload(send, "specialist/import", {"tenant": tenant}, path.read_bytes())


def next_version(send: Sender, tenant: str, name: str) -> int:
    return int(send("specialist/next-version", {"tenant": tenant, "name": name})["version"])


@contextmanager
def node(home: Home, overrides: list[str] | None = None) -> Iterator[Sender]:
    """Operator commands, run by the daemon if there is one, else by a node of our own."""
    try:
        call(home, "vtg/stats")
    except NoNode:
        refuse_if_service_stopped(home)
    else:
        yield partial(call, home)
        return
    from anyio.from_thread import start_blocking_portal

    from gnusnode.cli.progress import progress_bars
    from gnusnode.config import load_config
    from gnusnode.node import open_controls

    opened = open_controls(home, load_config(home, overrides or []), progress_bars)
    with start_blocking_portal("trio") as portal, portal.wrap_async_context_manager(opened) as run:
        yield lambda name, arguments: portal.call(run[name], arguments)


def _with_card(source: Path, name: str | None, send: Sender, tenant: str, scratch: Path) -> Path:
    """The source itself if it needs no change; else a specialist's file made from it."""
    from gnusnode.model.files.peft import read_peft
    from gnusnode.specialists.card import NAME, NAME_RULE, Card, read_specialist, write_specialist

    model = send("specialist/list", {})["model"]
    if source.is_dir():
        card, weights = None, read_peft(source, Path(model["path"]))
    else:
        card, weights = read_specialist(source)
    if card and name in (None, card.name):
        return source
    name = name or source.resolve().name.removesuffix(".gguf")
    if not re.match(NAME, name):
        raise BadRequest(f"A specialist's name has {NAME_RULE}. {name!r} does not; give --name.")
    version = next_version(send, tenant, name)
    card = card or Card(name, version, model["fingerprint"], created=int(time.time()))
    write_specialist(scratch / "specialist.gguf", replace(card, name=name), weights)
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
    )
