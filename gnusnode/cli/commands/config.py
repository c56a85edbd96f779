"""`gnusnode config`."""

import json

import typer

from gnusnode.cli.client import NoNode, call
from gnusnode.cli.options import HomeOption, JsonOption, SetOption
from gnusnode.cli.terminal import columns, escape_controls
from gnusnode.constants import Json
from gnusnode.home import Home, read_only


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
    rows = [
        (key, each["source"] + ", over the manifest" * ("overrides" in each), _text(each["value"]))
        for key, each in settings.items()
    ]
    typer.echo(escape_controls(columns([("KEY", "FROM", "VALUE"), *rows])))


def _settings(home: Home, overrides: list[str]) -> Json:
    if not overrides:
        try:
            return call(home, "config")
        except NoNode:
            pass
    from gnusnode.config import read_sources

    with read_only():
        return read_sources(home, overrides).describe()


def _text(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
