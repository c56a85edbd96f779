"""`gnusnode vtg`: inspect the shard, copy it to another device, or erase a tenant."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gnusnode.cli.client import NoNode, Sender, call, upload
from gnusnode.cli.options import HomeOption, JsonOption, SetOption
from gnusnode.constants import DEFAULT_TENANT, MB, Json
from gnusnode.errors import StorageError
from gnusnode.home import Home, replace_file

app = typer.Typer(help="Inspect, copy and erase what the graph has learned.", no_args_is_help=True)

TenantOption = Annotated[str, typer.Option("--tenant", help="Whose graph.")]


@app.command()
def stats(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show what the shard holds."""
    with _node(Home.find(home), overrides) as send:
        counts = send("vtg/stats", {})
    typer.echo(json.dumps(counts, indent=2) if as_json else "\n".join(_describe(counts)))


@app.command()
def export(
    file: Path,
    tenant: TenantOption = DEFAULT_TENANT,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Write a tenant's graph to a file that only the tenant's key opens."""
    with _node(Home.find(home), overrides) as send:
        reply = send("vtg/export", {"tenant": tenant})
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
        typer.echo("This tenant is public: anyone can open the file and extract its answers.")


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
    with _node(Home.find(home), overrides) as send:
        reply = upload(send, "vtg/import", {"tenant": tenant}, data)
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
        bool, typer.Option("--refill", help="Let peers refill it, after the next start.")
    ] = False,
    home: HomeOption = None,
    overrides: SetOption = None,
) -> None:
    """Erase all that the node keeps about a tenant, its specialists too, and stop syncing it."""
    if not (name := tenant or named):
        raise typer.BadParameter(f"name a tenant, such as `{DEFAULT_TENANT}`.")
    with _node(Home.find(home), overrides) as send:
        reply = send("vtg/forget", {"tenant": name, "refill": refill})
    peers = "Peers may refill it after the next start." if refill else "Peers will not refill it."
    typer.echo(f"Erased {name}: {reply['edges']:,} edges. {peers}")
    if fault := reply.get("fault"):
        typer.echo(f"The other tenants' edges are not saved: {fault}.")


@contextmanager
def _node(home: Home, overrides: list[str] | None) -> Iterator[Sender]:
    """The daemon if one runs, else the home's files."""
    try:
        call(home, "vtg/stats")
    except NoNode:
        pass
    else:
        yield partial(call, home)
        return
    with home.lock(), _files(home, overrides or []) as send:
        yield send


@contextmanager
def _files(home: Home, overrides: list[str]) -> Iterator[Sender]:
    import trio

    from gnusnode.admin.vtg import graph_controls, tenant_files
    from gnusnode.config import load_config
    from gnusnode.tenants import load_tenants
    from gnusnode.vtg.graph import Graph

    config = load_config(home, overrides)
    tenants = load_tenants(home, config.tenants, config.swarm.key_file)
    graph = Graph(home.path / "vtg", config.vtg, None, tenants)
    controls = graph_controls(graph, [tenant_files(home)], home)
    try:
        yield lambda name, arguments: trio.run(controls[name], arguments)
    finally:
        graph.release()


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
