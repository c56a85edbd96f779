"""`gnusnode vtg`: inspect the shard, copy it to another device, or erase a tenant."""

import json
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Annotated

import typer

from gnusnode.base.constants import DEFAULT_TENANT, MB, Json
from gnusnode.base.errors import StorageError, explained
from gnusnode.base.home import Home, refuse_to_replace
from gnusnode.cli.client import call, download, upload
from gnusnode.cli.options import HomeOption, JsonOption, SetOption, TenantOption
from gnusnode.cli.terminal import count, report_written

app = typer.Typer(help="Inspect, copy and erase what the graph has learned.", no_args_is_help=True)


@app.command()
def stats(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show what the shard holds."""
    counts = call(Home.find(home), "vtg/stats", {}, overrides)
    typer.echo(json.dumps(counts, indent=2) if as_json else "\n".join(_describe(counts)))


@app.command()
def export(
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a tenant's graph to a file that only the tenant's key opens."""
    from gnusnode.inference.vtg.export import is_archive

    refuse_to_replace(file, unless=is_archive)
    reply = download(Home.find(home), "vtg/export", {"tenant": tenant}, file, overrides)
    report_written(file, f"Wrote {reply['edges']:,} edges of {tenant} to {file}.")
    if reply["scope"] == "private":
        report_written(
            file,
            "This tenant has no shared key. Another device can import the file only with this "
            "home's private.key, as its own or as its swarm.key_file.",
        )
    elif reply["scope"] == "public":
        report_written(file, "This tenant is public: anyone can extract its answers from the file.")


@app.command("import")
def import_(
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Add an exported graph to this node's."""
    with explained(f"Cannot read {file}"), file.open("rb") as opened:
        data = opened if opened.seekable() else BytesIO(opened.read())
        reply = upload(Home.find(home), "vtg/import", {"tenant": tenant}, data, overrides)
    if reply["fault"]:
        raise StorageError(f"The import is not saved: {reply['fault']}.")
    typer.echo(f"Imported {reply['edges']:,} edges into {tenant}.")
    if reply["other_models"]:
        typer.echo(f"{reply['other_models']:,} of them are another model's, and will not be used.")


@app.command()
def forget(
    tenant: Annotated[str | None, typer.Argument(help="Whose graph.")] = None,
    named: Annotated[list[str] | None, typer.Option("--tenant", help="The same.")] = None,
    refill: Annotated[
        bool,
        typer.Option("--refill", help="After erasing it, let peers refill it at the next start."),
    ] = False,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Erase all that the node keeps about a tenant, specialists and corrections too."""
    names = {tenant, *(named or ())} - {None, ""}
    if len(names) != 1:
        raise typer.BadParameter(f"name one tenant, such as `{DEFAULT_TENANT}`.")
    [name] = names
    reply = call(Home.find(home), "vtg/forget", {"tenant": name, "refill": refill}, overrides)
    peers = "Peers may refill it after the next start." if refill else "Peers will not refill it."
    typer.echo(f"Erased {name}: {', '.join(_erased(reply))}. {peers}")
    if reply["fault"]:
        typer.echo(f"The other tenants' edges are not saved: {reply['fault']}.")


@app.command()
def refill(tenant: str, home: HomeOption = None, overrides: SetOption = None) -> None:
    """Let peers refill a forgotten tenant, after the next start. It erases nothing."""
    call(Home.find(home), "vtg/refill", {"tenant": tenant}, overrides)
    typer.echo(f"Peers may refill {tenant} after the next start.")


@app.command()
def drop_fragments(tenant: str, home: HomeOption = None, overrides: SetOption = None) -> None:
    """Drop what peers gave to a tenant's graph, and take no more until the next start."""
    reply = call(Home.find(home), "vtg/drop-fragments", {"tenant": tenant}, overrides)
    if reply["fault"]:
        raise StorageError(f"The fragments are still on the disk: {reply['fault']}.")
    typer.echo(f"Dropped {count(reply['fragments'], 'fragment')} that peers gave to {tenant}.")


def _erased(reply: Json) -> Iterator[str]:
    yield f"{reply['edges']:,} edges"
    yield from (f"the specialist {name}" for name in reply["specialists"])
    yield from (f"the unfinished teaching of {name}" for name in reply["teachings"])
    nouns = {
        "fleet_files": "published file",
        "heads": "head",
        "corrections": "correction",
        "unsure": "unsure answer",
    }
    yield from (count(reply[key], noun) for key, noun in nouns.items() if reply[key])


def _describe(stats: Json) -> Iterator[str]:
    size = f"{stats['bytes'] / MB:.1f} of {stats['budget_bytes'] / MB:g} MB"
    yield f"{stats['edges']:,} edges in {size}, after {stats['answers']:,} answers."
    yield (
        f"{stats['heard_edges']:,} come from peers. {stats['fragments']:,} fragments are held, and "
        f"{stats['quarantined']} origins are suspended."
    )
    if stats["dormant_edges"]:
        yield f"{stats['dormant_edges']:,} more belong to other models or keys, and will age out."
    if stats["fault"]:
        yield f"Not saved: {stats['fault']}."
    yield f"\n{'Tenant':<20} {'Edges':>10}"
    for tenant, edges in stats["by_tenant"].items():
        yield f"{tenant:<20} {edges:>10,}" + "  forgotten: no sync" * (tenant in stats["forgotten"])
    yield f"\n{'Kind':<20} {'Edges':>10} {'Proposed':>10} {'Confirmed':>10}"
    for kind, one in stats["by_kind"].items():
        yield f"{kind:<20} {one['edges']:>10,} {one['proposed']:>10,} {one['confirmed']:>10,}"
