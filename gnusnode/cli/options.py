"""Options that several commands share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

HomeOption = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="The node's folder. Default: the XDG state folder."),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated."),
]
TenantOption = Annotated[str, typer.Option("--tenant", metavar="NAME", help="Whose data it is.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
OperatorKeyOption = Annotated[
    Path | None,
    typer.Option(
        "--operator-key",
        metavar="FILE",
        help="The key from `gnusnode swarm init`. Default: swarm.operator.key in the home.",
    ),
]
PercentOption = Annotated[
    int | None, typer.Option(min=1, max=100, metavar="N", help="Only for this share of devices.")
]
LabelOption = Annotated[
    str | None, typer.Option(metavar="L", help="Only for the devices with this in node.labels.")
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="COLUMN", help="A table's input column. May be repeated."),
]
OutputOption = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="COLUMN", help="A column to answer. Default: all others."),
]
InstructionsOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The system prompt, where the file has none.")
]


def with_flags(overrides: Sequence[str] | None, flags: Mapping[str, str | None]) -> list[str]:
    """`--set`'s overrides, and the flags that stand for settings. Neither may undo the other."""
    given = {key: value for key, value in flags.items() if value}
    for override in overrides or ():
        key, _, value = map(str.strip, override.partition("="))
        if given.get(key, value) != value:
            raise typer.BadParameter(f"a flag sets {key} too. Give one.", param_hint="--set")
    return [*(overrides or ()), *(f"{key}={value}" for key, value in given.items())]
