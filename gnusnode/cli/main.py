"""The `gnusnode` command."""

import argparse
import os
import sys
from pathlib import Path

from gnusnode.base.errors import first_error


def main() -> None:
    try:
        if not _answer_status(sys.argv[1:]):
            from gnusnode.cli.app import app

            app(prog_name="gnusnode")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has what it wants, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        sys.exit(1)
    except Exception as error:
        if not (cause := first_error(error)):
            raise
        sys.exit(f"gnusnode: {cause}")


def _answer_status(arguments: list[str]) -> bool:
    """Scripts poll `status`, which takes less time than typer does to load. Help and mistakes are
    left to typer.
    """
    if arguments[:1] != ["status"]:
        return False
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--json", action="store_true")
    try:
        options, unknown = parser.parse_known_args(arguments[1:])
    except argparse.ArgumentError:
        return False
    if not unknown:
        from gnusnode.cli.status_text import print_status

        print_status(options.home, as_json=options.json)
        sys.stdout.flush()
    return not unknown
