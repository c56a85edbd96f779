"""How many schemas the daemon serves, and whether it ever passes off an invalid answer as good.

    python -m benchmarks.schemas schemas.jsonl [--max-tokens N] [--model NAME]

A line of the file is {"id": a name, "schema": a JSON Schema}. Each answer that ends with `stop` is
validated again here.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from jsonschema import validators
from referencing import Registry

from tests.support.daemons import Daemon
from tests.support.http_clients import CHAT, json_schema, user

FAILURES = ("invalid, and not said", "server error")


def outcome(daemon, schema, max_tokens):
    body = {"messages": user("Write a short example in JSON."), "max_tokens": max_tokens}
    body |= {"temperature": 0, "response_format": json_schema(schema)}
    response = daemon.http.post(CHAT, json=body)
    if response.is_error:
        return "refused" if response.status_code == 400 else "server error", response.text
    (choice,), verdict = response.json()["choices"], response.json()["gnus"]["verdicts"]["schema"]
    if choice["finish_reason"] == "length":
        return "cut off", None
    if not verdict["ok"]:
        return "invalid, and said", verdict["detail"]
    validator = validators.validator_for(schema)(schema, registry=Registry())
    error = next(validator.iter_errors(json.loads(choice["message"]["content"])), None)
    return ("invalid, and not said", error.message) if error else ("valid", None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--model", default="smollm2-135m")
    arguments = parser.parse_args()
    lines = arguments.file.read_text(encoding="utf-8-sig").splitlines()
    cases, counts = [json.loads(line) for line in lines if line.strip()], Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(Path(folder) / "home", {"model.name": arguments.model}) as daemon,
    ):
        for case in cases:
            kind, detail = outcome(daemon, case["schema"], arguments.max_tokens)
            counts[kind] += 1
            if detail:
                print(f"{case['id']}: {kind}: {detail[:200]}", flush=True)
    served = len(cases) - counts["refused"] - counts["server error"]
    print(f"{served} of {len(cases)} served: {dict(counts)}")
    return any(counts[kind] for kind in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
