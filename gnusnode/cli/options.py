"""Options that several commands share."""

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
