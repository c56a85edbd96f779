"""`gnusnode dashboard`."""

from contextlib import suppress
from typing import Annotated

import typer

from gnusnode.cli.client import get
from gnusnode.cli.options import HomeOption
from gnusnode.home import Home


def dashboard(
    home: HomeOption = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: any free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, or only print its link.")] = True,
) -> None:
    """Open the daemon's status page, through a loopback port that lasts until Ctrl-C."""
    import threading
    import webbrowser

    from gnusnode.cli.dashboard_proxy import DashboardProxy

    place = Home.find(home)
    get(place, "/gnus/v1/status")
    with DashboardProxy(place, port) as proxy, suppress(KeyboardInterrupt):
        typer.echo(proxy.link)
        typer.echo("The link works once. Ctrl-C closes the page's way to the node.", err=True)
        if browser:  # a text-mode browser does not return until it quits
            threading.Thread(target=webbrowser.open, args=(proxy.link,), daemon=True).start()
        proxy.serve_forever()
