"""`gnusnode fleet`: see and change every device from any member."""

import typer

app = typer.Typer(help="See and change every device from any member.", no_args_is_help=True)
