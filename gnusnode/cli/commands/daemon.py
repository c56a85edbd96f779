"""`gnusnode run`, `status` and `config`."""

import json
from contextlib import suppress
from typing import Annotated

import typer

from gnusnode.base.constants import Json
from gnusnode.base.home import Home, read_only
from gnusnode.cli.client import NoNode, call
from gnusnode.cli.options import HomeOption, JsonOption, SetOption, with_flags
from gnusnode.cli.status_text import print_status
from gnusnode.cli.terminal import columns, escape_controls


def run(
    home: HomeOption = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="The model to serve, or `none`.")
    ] = None,
    listen: Annotated[
        list[str] | None, typer.Option(metavar="MULTIADDR", help="Accept peers here.")
    ] = None,
    bootstrap: Annotated[
        list[str] | None, typer.Option(metavar="MULTIADDR", help="Join a swarm through this peer.")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Serve the model on the home's socket, in the foreground."""
    import trio

    from gnusnode.cli.progress import progress_bars
    from gnusnode.node.node import serve

    flags = {"model.name": model}
    for key, addresses in ("swarm.listen", listen), ("swarm.bootstrap", bootstrap):
        if addresses:
            flags[key] = json.dumps(addresses)
    trio.run(serve, Home.find(home), with_flags(overrides, flags), progress_bars)


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what the daemon is running, and what speculation has gained."""
    print_status(home, as_json=as_json)


def config(
    home: HomeOption = None, overrides: SetOption = None, as_json: JsonOption = False
) -> None:
    """Show each setting in effect, and where it came from.

    They are the running node's. With no node, or with --set, they are what a start would use.
    """
    settings = _settings(Home.find(home), overrides or [])
    if as_json:
        typer.echo(json.dumps(settings, indent=2))
        return
    rows = [(key, _source(each), _text(each["value"])) for key, each in settings.items()]
    typer.echo(escape_controls(columns([("KEY", "FROM", "VALUE"), *rows])))


def _settings(home: Home, overrides: list[str]) -> Json:
    if not overrides:
        with suppress(NoNode):
            return call(home, "config")
    from gnusnode.node.config import read_sources

    with read_only():
        return read_sources(home, overrides).describe()


def _source(setting: Json) -> str:
    source: str = setting["source"]
    if "overrides" in setting:
        return f"{source}, over the manifest"
    return f"{source}, until a restart" if "after_restart" in setting else source


def _text(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
