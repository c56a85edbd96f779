"""The subcommands of `gnusnode`."""

from typing import Annotated

import typer

from gnusnode import __version__
from gnusnode.cli.commands import (
    apply,
    ask,
    bench,
    daemon,
    dashboard,
    doctor,
    eval,
    feedback,
    fleet,
    model,
    policy,
    reset,
    specialist,
    swarm,
    teach,
    train,
    vtg,
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    daemon.run,
    ask.ask,
    daemon.status,
    swarm.peers,
    daemon.config,
    dashboard.dashboard,
    doctor.doctor,
    reset.reset,
    bench.bench,
    teach.teach,
    apply.apply,
):
    app.command()(command)
app.command("eval")(eval.evaluate)
app.add_typer(model.app, name="model")
app.add_typer(specialist.app, name="specialist")
app.add_typer(swarm.app, name="swarm")
app.add_typer(fleet.app, name="fleet")
app.add_typer(vtg.app, name="vtg")
app.add_typer(policy.app, name="policy")
app.add_typer(feedback.app, name="feedback")
app.add_typer(train.app, name="train")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Serve a small language model through the OpenAI API: faster, with the same answer."""
    if version:
        print(f"gnusnode {__version__}")
        raise typer.Exit
    if context.invoked_subcommand != "peers":  # Scripts poll it.
        from gnusnode.base.logs import configure_logs

        configure_logs()
