"""`gnusnode vtg`: see the shard, carry it to another device, or erase a tenant."""

import base64
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gnusnode.cli.client import NoNode, call
from gnusnode.cli.options import HomeOption, JsonOption, SetOption
from gnusnode.constants import DEFAULT_TENANT, MB, Json
from gnusnode.errors import StorageError
from gnusnode.home import Home, replace_file

app = typer.Typer(help="See, carry and erase what the graph has learned.", no_args_is_help=True)

Caller = Callable[[str, Json], Json]
TenantOption = Annotated[str, typer.Option("--tenant", help="Whose graph.")]

PIECE_BYTES = 1_000_000  # of an import, so that each fits in a request


@app.command()
def stats(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show what the shard holds."""
    with _node(Home.find(home), overrides) as ask:
        held = ask("vtg/stats", {})
    typer.echo(json.dumps(held, indent=2) if as_json else "\n".join(_describe(held)))


@app.command()
def export(
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a tenant's graph to a file that only the tenant's key opens."""
    with _node(Home.find(home), overrides) as ask:
        reply = ask("vtg/export", {"tenant": tenant})
    try:
        replace_file(file, base64.b64decode(reply["data"]))
    except OSError as error:
        raise StorageError(f"Cannot write {file}: {error.strerror}.") from None
    typer.echo(f"Wrote {reply['edges']:,} edges of {tenant} to {file}.")
    if reply["scope"] == "private":
        typer.echo(
            "This tenant has no shared key. Another device can import the file only with this "
            "home's private.key, as its own or as its swarm.key_file."
        )
    elif reply["scope"] == "public":
        typer.echo("This tenant is public: anyone can open the file and draw its answers out.")


@app.command("import")
def import_(
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Add an exported graph to this node's."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise StorageError(f"Cannot read {file}: {error.strerror}.") from None
    with _node(Home.find(home), overrides) as ask:
        for offset in range(0, len(data) or 1, PIECE_BYTES):
            piece = base64.b64encode(data[offset : offset + PIECE_BYTES]).decode()
            sent = {"tenant": tenant, "offset": offset, "size": len(data), "data": piece}
            reply = ask("vtg/import", sent)
    if reply["fault"]:
        raise StorageError(f"The import is not saved: {reply['fault']}.")
    typer.echo(f"Imported {reply['edges']:,} edges into {tenant}.")
    if reply["other_models"]:
        typer.echo(f"{reply['other_models']:,} of them are another model's, and will not be used.")


@app.command()
def forget(
    tenant: Annotated[str | None, typer.Argument(help="Whose graph.")] = None,
    named: Annotated[str | None, typer.Option("--tenant", help="The same.")] = None,
    refill: Annotated[
        bool, typer.Option("--refill", help="Let peers teach it again, after the next start.")
    ] = False,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Erase a tenant's edges, traces, cached prefixes and heads, and stop syncing it."""
    if not (name := tenant or named):
        raise typer.BadParameter(f"name a tenant, such as `{DEFAULT_TENANT}`.")
    with _node(Home.find(home), overrides) as ask:
        reply = ask("vtg/forget", {"tenant": name, "refill": refill})
    peers = "Peers may refill it after the next start." if refill else "Peers will not refill it."
    typer.echo(f"Erased {name}: {reply['edges']:,} edges. {peers}")


@contextmanager
def _node(home: Home, overrides: list[str] | None) -> Iterator[Caller]:
    """The daemon if one runs, else the home's files."""
    try:
        call(home, "vtg/stats")
    except NoNode:
        pass
    else:
        yield partial(call, home)
        return
    with home.lock(), _files(home, overrides or []) as ask:
        yield ask


@contextmanager
def _files(home: Home, overrides: list[str]) -> Iterator[Caller]:
    import trio

    from gnusnode.admin.vtg import graph_controls, head_files
    from gnusnode.config import load_config
    from gnusnode.tenants import load_tenants
    from gnusnode.vtg.graph import Graph

    config = load_config(home, overrides)
    tenants = load_tenants(home, config.tenants, config.swarm.key_file)
    graph = Graph(home.path / "vtg", config.vtg, None, tenants)
    controls = graph_controls(graph, [head_files(home)])
    try:
        yield lambda name, arguments: trio.run(controls[name], arguments)
    finally:
        graph.release()


def _describe(held: Json) -> Iterator[str]:
    yield (
        f"{held['edges']:,} edges in {held['bytes'] / MB:.1f} of {held['budget_bytes'] / MB:g} MB, "
        f"after {held['answers']:,} answers."
    )
    yield (
        f"{held['heard_edges']:,} come from peers. {held['fragments']:,} fragments are held, and "
        f"{held['quarantined']} origins are in quarantine."
    )
    if held["dormant_edges"]:
        yield f"{held['dormant_edges']:,} more belong to other models or keys, and will age out."
    if held["fault"]:
        yield f"Not saved: {held['fault']}."
    yield f"\n{'Tenant':<20} {'Edges':>10}"
    for tenant, edges in held["by_tenant"].items():
        yield f"{tenant:<20} {edges:>10,}" + "  forgotten: no sync" * (tenant in held["forgotten"])
    yield f"\n{'Kind':<20} {'Edges':>10} {'Proposed':>10} {'Confirmed':>10}"
    for kind, one in held["by_kind"].items():
        yield f"{kind:<20} {one['edges']:>10,} {one['proposed']:>10,} {one['confirmed']:>10,}"
