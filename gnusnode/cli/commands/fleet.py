"""`gnusnode fleet`: see and change every device from any member."""

import typer

from gnusnode.cli.commands import fleet_change, fleet_examples, fleet_history, fleet_status

app = typer.Typer(help="See and change every device from any member.", no_args_is_help=True)
app.command()(fleet_status.status)
app.command("set")(fleet_change.set_)
for command in (
    fleet_change.unset,
    fleet_change.model,
    fleet_change.publish,
    fleet_change.rollback,
    fleet_history.history,
    fleet_examples.examples,
):
    app.command()(command)
