"""How many schemas the daemon serves, and whether it ever passes off an invalid answer as good.

    python -m benchmarks.schemas [schemas.jsonl] [--max-tokens N] [--model NAME]

A line of the file is {"id": a name, "schema": a JSON Schema}. Each answer that ends with `stop` is
validated again here. With no file, zod and pydantic generate 30 schemas each and validate the
answers themselves, and 58 must be valid. That needs Node 20 or later, and npm.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from jsonschema import validators
from referencing import Registry

from benchmarks.library_types import Pydantic, Zod
from tests.support.daemons import Daemon
from tests.support.http_clients import CHAT, json_schema, user

FAILURES = ("invalid, and not said", "server error")
GENERATED_VALID = 58


class SchemaFile:
    """Schemas from a file, with the `jsonschema` package as their judge."""

    def __init__(self, path):
        self.name = path.stem
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        cases = [json.loads(line) for line in lines if line.strip()]
        self._schemas = {case["id"]: case["schema"] for case in cases}

    def schemas(self):
        return self._schemas

    def accepted(self, answers):
        return [name for name, answer in answers.items() if self._accepts(name, answer)]

    def _accepts(self, name, answer):
        schema = self._schemas[name]
        return validators.validator_for(schema)(schema, registry=Registry()).is_valid(answer)


def outcome(daemon, schema, max_tokens):
    """What the daemon says of its answer, and the answer or the fault."""
    body = {"messages": user("Write a short example in JSON."), "max_tokens": max_tokens}
    body |= {"temperature": 0, "response_format": json_schema(schema)}
    response = daemon.http.post(CHAT, json=body)
    if response.is_error:
        return "refused" if response.status_code == 400 else "server error", response.text
    (choice,), verdict = response.json()["choices"], response.json()["gnus"]["verdicts"]["schema"]
    if choice["finish_reason"] == "length":
        return "cut off", choice["message"]["content"]
    if not verdict["ok"]:
        return "invalid, and said", verdict["detail"]
    return "valid", choice["message"]["content"]


def count_outcomes(daemon, source, max_tokens):
    found = {name: outcome(daemon, each, max_tokens) for name, each in source.schemas().items()}
    passed = {name: json.loads(text) for name, (kind, text) in found.items() if kind == "valid"}
    for name in passed.keys() - source.accepted(passed):
        found[name] = "invalid, and not said", found[name][1]
    for name, (kind, text) in found.items():
        if kind != "valid":
            print(f"{source.name} {name}: {kind}: {text[:200]}", flush=True)
    return Counter(kind for kind, _ in found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--model", default="granite-4.0-350m")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(Path(folder) / "home", {"model.name": arguments.model}) as daemon,
    ):
        sources = (
            [SchemaFile(arguments.file)] if arguments.file else [Zod(Path(folder)), Pydantic()]
        )
        counts = sum((count_outcomes(daemon, s, arguments.max_tokens) for s in sources), Counter())
    served = counts.total() - counts["refused"] - counts["server error"]
    print(f"{served} of {counts.total()} served: {dict(counts)}")
    if arguments.file:
        return any(counts[kind] for kind in FAILURES)
    return counts["valid"] < GENERATED_VALID


if __name__ == "__main__":
    sys.exit(main())
