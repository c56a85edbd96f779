"""`gnusnode apply` beside 8 clients that send the same rows, and its memory as the rows grow.

    python -m benchmarks.apply SPECIALIST.gguf TABLE [ROWS]

The specialist is from `gnusnode specialist export`, and was taught on smollm2-135m from such a
table. Its inputs are numbered and repeated to make the rows, 10,000 unless given. The clients send
a tenth as many others. Linux only.
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

from gnusnode.teaching.examples.files import read_examples
from tests.support.daemons import Daemon, gnusnode
from tests.support.fleet import verdict

CLIENTS = 8


def applied(node, name, texts, path):
    """Seconds for each row, start-up included, and the command's peak memory in MB."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ("text", *texts))
    command = [*node.program, "apply", name, path, "--input", "text", "--home", node.home]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    return (time.perf_counter() - start) / len(texts), usage.ru_maxrss / 1000


def asked(node, name, texts):
    """Seconds for each row."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        options = {"model": name, "max_tokens": None, "gnus": {"learn": False}}
        list(clients.map(lambda text: node.chat(text, **options), texts))
    return (time.perf_counter() - start) / len(texts)


def main(specialist, table, rows=10_000):
    rows, inputs = int(rows), [example.question for example in read_examples([Path(table)])]
    # No two are alike, since `apply` asks once for equal rows, and the node caches prompts.
    texts = (f"{number}. {text}" for number, text in enumerate(cycle(inputs), 100_000))
    warming, few, others, many = (
        list(islice(texts, n)) for n in (32, rows // 10, rows // 10, rows)
    )
    settings = {"model.threads": None, "model.context": None}
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder, "home"), settings) as node:
        gnusnode("specialist", "import", specialist, "--home", node.home, check=True)
        name = node.status()["specialists"][0]["name"]
        asked(node, name, warming)
        _, few_mb = applied(node, name, few, Path(folder, "few.csv"))
        by_clients = asked(node, name, others)
        by_apply, many_mb = applied(node, name, many, Path(folder, "many.csv"))
    print(f"a row: {1000 * by_apply:.1f} ms by apply, {1000 * by_clients:.1f} ms by the clients")
    print(f"memory: {few_mb:.0f} MB for {len(few):,} rows, {many_mb:.0f} MB for {rows:,}")
    met = [
        verdict("time of a row", by_apply / by_clients, 1, "x the clients'"),
        verdict("memory for ten times the rows", many_mb / few_mb, 1.1, "x"),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
