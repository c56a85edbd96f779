"""`gnusnode status`."""

from gnusnode.cli.options import HomeOption, JsonOption
from gnusnode.cli.status_text import print_status


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show what the daemon is running, and what speculation has gained."""
    print_status(home, as_json=as_json)
