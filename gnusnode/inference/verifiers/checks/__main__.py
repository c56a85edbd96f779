"""The checker's process: a line of JSON in, a line of JSON out, until its input ends."""

import json
import re
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import astuple

from gnusnode.base.constants import MB
from gnusnode.inference.verifiers.checks.code import check_python, check_sql
from gnusnode.inference.verifiers.checks.json_text import check_json, mend_json
from gnusnode.inference.verifiers.verifier import CheckResult

CPU_S = 1.0
MEMORY_BYTES = 256 * MB

CHECKS: dict[str, Callable[[str, str], CheckResult]] = {
    "json": check_json,
    "python": check_python,
    "sql": check_sql,
}


def compile_grammar(grammar: str) -> bool:
    """Meet this process's limits before the engine does. Bytes stand in for the vocabulary."""
    from llguidance import LLMatcher, LLTokenizer  # only schemas with patterns need it

    any_control = re.sub(r"<\[\d+]>", "<[0]>", grammar)
    matcher = LLMatcher(LLTokenizer("byte"), any_control, log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()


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
