"""The checker's process: a line of JSON in, a line of JSON out, until its input ends."""

import json
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import astuple

from gnusnode.constants import MB
from gnusnode.verifiers.checks.grammar import compile_grammar
from gnusnode.verifiers.checks.json_text import check_json, mend_json
from gnusnode.verifiers.checks.python import check_python
from gnusnode.verifiers.checks.sql import check_sql
from gnusnode.verifiers.verifier import CheckResult

CPU_S = 1.0
MEMORY_BYTES = 256 * MB

CHECKS: dict[str, Callable[[str, str], CheckResult]] = {
    "json": check_json,
    "python": check_python,
    "sql": check_sql,
}


def reply(task: str, text: str, context: str) -> object:
    if task == "mend":
        return mend_json(text)
    if task == "grammar":
        return compile_grammar(text)
    return astuple(CHECKS[task](text, context))[:3]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        # Nothing handles SIGPROF, so it ends the process even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, CPU_S)
        print(json.dumps(reply(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
