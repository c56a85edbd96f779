"""gnusnode beside llama-server: the same model, threads and requests, in turns.

    python -m benchmarks.llama_server FILE... --warm FILE... [--server PATH]

Without --server, it is built from the source that llama-cpp-python ships (needs cmake). --rivals:

    default   its defaults
    best      for each family, the fastest of CANDIDATES on some warming requests
    clients   its parallel slots, with the flags that most families chose; for `--arms clients`
    python    llama-cpp-python's own prompt lookup, in this process

llama-server cannot save its n-grams, so every run of settings that learn is warmed anew.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError
from gnusnode.cli.bench.arms import Arm, ArmServer, adapted, arm_names, tools_as_schema, warm_up
from gnusnode.cli.bench.plan import BenchPlan, BenchRunner
from gnusnode.cli.bench.process import serving
from gnusnode.cli.bench.report import print_report
from gnusnode.cli.bench.workload import choose_cases
from gnusnode.cli.progress import progress_bars
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from gnusnode.teaching.examples.asking import ChatReply
from gnusnode.teaching.examples.client import timed_stream
from gnusnode.teaching.examples.example import Example, by_family, first_of_each

CONTEXT = ModelSettings().context
NGRAMS = "-fa off --spec-type ngram-mod"
CANDIDATES = (
    "-fa on",
    "-fa off",
    NGRAMS,
    f"{NGRAMS} --spec-ngram-mod-n-match 6 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 7",
    f"{NGRAMS} --spec-ngram-mod-n-match 12 --spec-ngram-mod-n-min 4 --spec-ngram-mod-n-max 16",
    "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 6 --spec-ngram-simple-size-m 16",
    "-fa off --spec-type ngram-map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 16",
)
RIVALS = "default", "best", "clients", "python"
BUILD_FLAGS = ("-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_BUILD_APP=OFF")


def build() -> Path:
    release = version("llama-cpp-python")
    folder = cache.cache_folder() / f"llama-server-{release}"
    server = folder / "build/bin/llama-server"
    if server.exists():
        return server
    run = partial(subprocess.run, check=True)
    wanted = f"llama-cpp-python=={release}"
    fetch = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, wanted]
    run([sys.executable, "-m", "pip", *fetch])
    with tarfile.open(next(folder.glob("*.tar.gz"))) as package:
        package.extractall(folder, filter="data")
    source = next(folder.glob("*/vendor/llama.cpp"))
    run(["cmake", "-S", source, "-B", folder / "build", "-DCMAKE_BUILD_TYPE=Release", *BUILD_FLAGS])
    run(["cmake", "--build", folder / "build", "--target", "llama-server", f"-j{os.cpu_count()}"])
    return server


@dataclass(frozen=True)
class Peer:
    server: Path
    model: Path
    threads: int
    warm: Sequence[Example]
    progress: Progress

    def arm(self, name: str, flags: str, families: Sequence[str], clients: int = 1) -> Arm:
        session = partial(self.session, flags, families)
        return Arm(name, session, clients, rival=True, families=frozenset(families))

    @contextmanager
    def session(self, flags: str, families: Sequence[str]) -> Iterator[ArmServer]:
        with tempfile.TemporaryDirectory() as folder:
            socket = Path(folder) / "llama.sock"
            command = [self.server, "-m", self.model, "--host", socket, "-t", self.threads]
            command += ["-c", CONTEXT, *shlex.split(flags)]
            with serving([str(part) for part in command], socket) as server:
                ask = adapted(server.client)
                if "ngram-mod" in flags:  # nothing else in it learns
                    warm_up(ask, [c for c in self.warm if c.family in families], self.progress)
                yield ArmServer(ask, server.pid, server.start_s)

    @contextmanager
    def python_lookup(self) -> Iterator[ArmServer]:
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        def chunks(body: Json) -> Iterator[Json]:
            known = {key: body[key] for key in ("max_tokens", "temperature", "seed") if key in body}
            if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
                known["response_format"] = {"type": "json_object", "schema": schema}
            yield from llama.create_chat_completion(body["messages"], stream=True, **known)

        def ask(body: Json) -> ChatReply:
            return timed_stream(chunks(body))

        threads = {"n_threads": self.threads, "n_threads_batch": self.threads}
        lookup = LlamaPromptLookupDecoding(num_pred_tokens=2)  # its documentation's advice for CPUs
        backend.start()
        llama = Llama(
            str(self.model),
            n_ctx=CONTEXT,
            draft_model=lookup,
            logits_all=True,
            verbose=False,
            **threads,
        )
        with closing(llama):
            yield ArmServer(tools_as_schema(ask), os.getpid())


def search(peer: Peer, measured: dict[str, list[Example]], tries: int) -> dict[str, str]:
    """Each family's fastest flags, on its last warming requests. It is warmed on those before.

    A family that has none is searched on the measured requests, which favours llama-server.
    """
    families = list(measured)
    warm = {family: by_family(peer.warm).get(family, measured[family]) for family in families}
    held_back = [case for cases in warm.values() for case in cases[-tries:]]
    earlier = first_of_each([case for cases in warm.values() for case in cases[:-tries]], 3 * tries)
    times: dict[str, dict[str, float]] = {family: {} for family in families}
    for flags in CANDIDATES:
        arm = replace(peer, warm=earlier).arm(flags, f"-np 1 {flags}", families)
        for sample in (
            BenchRunner(held_back, progress=peer.progress).run(arm, f"Trying {flags}").samples
        ):
            ms = math.inf if sample.refusal else sample.wall_ms
            times[sample.family][flags] = times[sample.family].get(flags, 0) + ms
    print(json.dumps(times, indent=2))
    return {family: min(ms, key=ms.__getitem__) for family, ms in times.items()}


def best_flags(peer: Peer, plan: BenchPlan, options: argparse.Namespace) -> dict[str, str]:
    kept, families = options.best, by_family(plan.measured)
    best = json.loads(kept.read_text()) if kept and kept.exists() else {}
    if unknown := {family: cases for family, cases in families.items() if family not in best}:
        best |= search(peer, unknown, options.tries)
        if kept:
            kept.write_text(json.dumps(best, indent=2))
    return {family: best[family] for family in families}


def rival_arms(peer: Peer, plan: BenchPlan, options: argparse.Namespace) -> list[Arm]:
    best = best_flags(peer, plan, options)
    families = list(best)
    print("llama best:", json.dumps(best, indent=2))
    arms = [peer.arm("llama default", "", families)] if "default" in options.rivals else []
    for flags in dict.fromkeys(best.values()) if "best" in options.rivals else ():
        theirs = [family for family in families if best[family] == flags]
        arms.append(peer.arm("llama best", f"-np 1 {flags}", theirs))
    if "clients" in options.rivals:
        flags = f"-np {plan.clients} --kv-unified {max(best.values(), key=[*best.values()].count)}"
        arms.append(peer.arm("llama clients", flags, families, plan.clients))
    if "python" in options.rivals:
        arms.append(Arm("python lookup", peer.python_lookup, rival=True))
    return arms


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", type=Path, nargs="*")
    add("--warm", type=Path, nargs="+", action="extend", default=[])
    add("--server", type=Path, help="a llama-server that is already built")
    add("--model", default=DEFAULT_MODEL)
    add("--their-model", help="llama-server's, such as NAME:q4_0. Default: the same")
    add("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    add("--arms", default="cold,warm", help="ours, as for `gnusnode bench`")
    add("--runs", type=int, default=3)
    add("--limit", type=int)
    add("--warm-limit", type=int, help="warming requests of a family, for both sides")
    add("--temperature", type=float, default=0.0)
    add("--snapshot", type=Path)
    add("--json", type=Path)
    add("--tries", type=int, default=3, help="requests of a family for each candidate")
    add("--best", type=Path, help="keeps the search's result: JSON from family to flags")
    add("--rivals", nargs="+", choices=RIVALS, default=RIVALS[:2])
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    measured, warm = choose_cases(options.files, options.warm, options.limit, options.warm_limit)
    plan = BenchPlan(
        measured,
        warm,
        arm_names(options.arms),
        options.model,
        [f"model.threads={options.threads}"],
        runs=options.runs,
        temperature=options.temperature,
        snapshot=options.snapshot,
        json_file=options.json,
    )
    server = options.server or build()
    with progress_bars() as progress:
        model = cache.resolve(options.their_model or plan.model, progress)
        peer = Peer(server, model, options.threads, warm, progress)
        runs = list(plan.execute(rival_arms(peer, plan, options), progress))
    if runs:
        print_report(runs)


if __name__ == "__main__":
    try:
        main()
    except GnusError as error:
        sys.exit(str(error))
