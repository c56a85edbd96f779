"""`gnusnode doctor`."""

import typer

from gnusnode.base.home import Home, read_only
from gnusnode.cli.options import HomeOption, SetOption
from gnusnode.cli.terminal import escape_controls

COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@read_only()
def doctor(home: HomeOption = None, overrides: SetOption = None) -> None:
    """Check this device, the settings and the bootstrap peers, and say how to fix what is wrong."""
    from gnusnode.cli.doctor_checks import run_checks

    failed = False
    for subject, diagnosis in run_checks(Home.find(home), overrides or ()):
        mark = typer.style(diagnosis.level.ljust(6), fg=COLOURS[diagnosis.level], bold=True)
        typer.echo(f"{mark}{subject:<13}{escape_controls(diagnosis.text)}")
        failed |= diagnosis.level == "fail"
    raise typer.Exit(failed)
