"""`python -m benchmarks.correction JOB.jsonl`: from a correction on one device to all.

Real daemons with one thread each, and an office with no model. It teaches `--lines` of the file,
and corrects the first other line that the fleet answers wrongly. Needs a quiet machine.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.fleet_demo import ROLLOUT_S, Shop
from gnusnode.base.constants import MB
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.settings import DEFAULT_MODEL
from gnusnode.teaching.examples.client import ChatClient
from gnusnode.teaching.examples.evaluation import Result
from gnusnode.teaching.examples.example import Example
from gnusnode.teaching.examples.files import read_files, write_examples
from gnusnode.teaching.specialists.card import read_specialist

TARGET_S, TARGET_SHARE = 60, 0.1
RANK = 16  # of the adapter that `teach` trains


def is_right(till: ChatClient, example: Example) -> bool:
    return Result.of(example, till.ask(example.request | {"model": "job", "temperature": 0})).right


def version(till: ChatClient) -> int:
    return int(till.get("/gnus/v1/status")["specialists"][0]["version"])


def received(till: ChatClient) -> int:
    """All of its traffic, and not only the file's."""
    return int(till.get("/gnus/v1/status")["swarm"]["bytes_received"])


def adapter_bytes(model: str) -> int:
    """Two matrices of 16-bit numbers for each linear layer."""
    tensors = read_header(cache.resolve(model)).tensors
    shapes = (info.shape for name, info in tensors.items() if name.startswith("blk."))
    return sum(2 * RANK * sum(shape) for shape in shapes if min(shape) > 1)


def measure(shop: Shop, untaught: list[Example], model: str, *, has_adapter: bool) -> bool:
    tills = list(shop.tills.values())
    wrong = next((each for each in untaught if not is_right(tills[0], each)), None)
    if wrong is None:
        sys.exit("The fleet answers every other line rightly. Give fewer --lines.")
    before, began = list(map(received, tills)), time.monotonic()
    tills[0].post("/v1/feedback", {"request": wrong.request, "answer": wrong.answer})
    shop.order("teach", "job", "--yes")
    command_s = time.monotonic() - began
    while min(map(version, tills)) < 2 and time.monotonic() < began + command_s + ROLLOUT_S:
        time.sleep(0.1)
    right = sum(is_right(till, wrong) for till in tills)
    seconds = time.monotonic() - began
    most = max(received(till) - was for till, was in zip(tills, before, strict=True))

    whole = tills[0].get("/gnus/v1/status")["specialists"][0]["bytes"]  # without the encoder
    whole += 0 if has_adapter else adapter_bytes(model)
    print(f"\n{right} of {len(tills)} answer rightly after {seconds:.1f} s (target {TARGET_S}).")
    print(f"`fleet teach` took {command_s:.1f} s of that.")
    print(
        f"A device received at most {most / MB:.2f} MB: {most / whole:.1%} (target "
        f"{TARGET_SHARE:.0%}) of the {whole / MB:.1f} MB of a specialist with an adapter"
        f"{'' if has_adapter else ', whose size is calculated'}."
    )
    return right == len(tills) and seconds <= TARGET_S and most <= TARGET_SHARE * whole


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--lines", type=int, default=600)
    parser.add_argument("--devices", type=int, default=10)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--adapter", action="store_true", help="train one: torch, and minutes")
    options = parser.parse_args()
    examples = list(read_files([options.job]).examples)
    random.Random(0).shuffle(examples)
    with (
        tempfile.TemporaryDirectory(prefix="gnus-") as folder,
        Shop(Path(folder), options.model) as shop,
    ):
        taught, untaught = examples[: options.lines], examples[options.lines :]
        write_examples(shop.folder / "job.jsonl", (each.line() for each in taught))
        shop.open([f"till-{number}" for number in range(options.devices)])
        shop.command("teach", "job", "job.jsonl", *([] if options.adapter else ["--quick"]))
        shop.order("publish", "job")
        shop.await_manifest(1)
        _, adapter = read_specialist(shop.folder / "office/specialists/default/job.gguf")
        return measure(shop, untaught, options.model, has_adapter=adapter is not None)


if __name__ == "__main__":
    sys.exit(not main())
