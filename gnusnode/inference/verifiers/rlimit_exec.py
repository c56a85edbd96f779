"""`rlimit_exec.py BYTES SECONDS COMMAND...`: set limits, then exec the command.

This is a program of its own because a threaded process cannot safely run Python after a fork.
"""

import os
import resource
import signal
import sys

CANNOT_START = 127
FILE_BYTES = 64_000_000


def main() -> None:
    memory, seconds, *command = sys.argv[1:]
    limits = {
        resource.RLIMIT_DATA: int(memory),  # not address space, of which Node and Go reserve GBs
        resource.RLIMIT_CPU: int(seconds),  # ends even a child that has left the process group
        resource.RLIMIT_FSIZE: FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, wanted in limits.items():
        allowed = resource.getrlimit(kind)[1]
        limit = wanted if allowed == resource.RLIM_INFINITY else min(wanted, allowed)
        resource.setrlimit(kind, (limit, limit))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}")
        sys.exit(CANNOT_START)


if __name__ == "__main__":
    main()
