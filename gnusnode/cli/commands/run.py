"""`gnusnode run`."""

import json
from typing import Annotated

import typer

from gnusnode.cli.options import HomeOption, SetOption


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
    from gnusnode.home import Home
    from gnusnode.node import serve

    place, flags = Home.find(home), list(overrides or ())
    if model:
        flags.append(f"model.name={model}")
    for key, addresses in ("swarm.listen", listen), ("swarm.bootstrap", bootstrap):
        if addresses:
            flags.append(f"{key}={json.dumps(addresses)}")
    trio.run(serve, place, flags, progress_bars)
