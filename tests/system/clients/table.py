"""Runs in the drill's own venv: every task with every client, as a table."""

import sys

from tests.system.clients.heavy import HEAVY
from tests.system.clients.light import LIGHT
from tests.system.clients.tasks import TASKS, perform


def outcome(client, task, failures):
    if not hasattr(client, task):
        return "-"
    try:
        perform(client(), task)
    except Exception as error:
        failures.append(f"{client.__name__}, {task}: {error!r:.600}")
        return "FAIL"
    return "ok"


def main():
    failures = []
    print(f"{'':22}", *(f"{task:11}" for task in TASKS))
    for client in LIGHT + HEAVY:
        outcomes = [f"{outcome(client, task, failures):11}" for task in TASKS]
        print(f"{client.__name__:22}", *outcomes, flush=True)
    return "\n".join(failures) or 0


if __name__ == "__main__":
    sys.exit(main())
