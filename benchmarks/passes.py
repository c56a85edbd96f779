"""What a pass costs on our kernels and on llama.cpp's: `python -m benchmarks.passes`.

With `--lora RANK`, what it costs on ours with an adapter on every linear layer, and without.
The two take turns, so that both meet the same noise. Run it on a quiet machine.
"""

import argparse
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf

from gnusnode.inference.model.files import cache
from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from tests.inference.model.kernels.compiling import compile_c
from tests.inference.model.kernels.tiny import rows_of, tokens, write_adapter

# Prints one core's multiply-adds a second: bytes into 32-bit sums, with nothing to load.
PEAK = r"""
#include <stdio.h>
#include <time.h>
#define DOT(a, b) "vpmaddubsw %ymm14, %ymm15, %ymm" #a "; vpmaddwd %ymm" #a ", %ymm13, %ymm" #a \
                  "; vpaddd %ymm" #a ", %ymm" #b ", %ymm" #b ";"
int main(void) {
    double best = 0;
    for (int round = 0; round < 20; round++) {
        clock_t start = clock();
        for (int i = 0; i < 2000000; i++) __asm__(DOT(0, 4) DOT(1, 5) DOT(2, 6) DOT(3, 7));
        double rate = 2e6 * 4 * 32 * CLOCKS_PER_SEC / (clock() - start);
        if (rate > best) best = rate;
    }
    printf("%f", best);
}
"""


def peak(threads: int) -> float:
    if platform.machine() != "x86_64":
        return float("nan")
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder) / "peak.c", Path(folder) / "peak"
        source.write_text(PEAK)
        compile_c(source, "-o", program)
        return threads * float(subprocess.check_output([program]))


def filled(path: Path, settings: ModelSettings, text: list[int], *, ours: bool) -> LlamaContext:
    context = LlamaContext(path, settings, 1, ours=ours)
    for first in range(0, len(text), context.max_rows):
        rows = rows_of(text[: first + context.max_rows], 0, first, scored=False)
        context.run([*rows[:-1], rows[-1]._replace(scored=True)])
    return context


def timed(context: LlamaContext, rows: list[Row]) -> float:
    started = time.perf_counter()
    context.run(rows)
    seconds = time.perf_counter() - started
    context.truncate(0, rows[0].position)
    return seconds


def medians(passes: list[tuple[LlamaContext, list[Row]]], rounds: int) -> list[float]:
    timings = [[timed(*one) for one in passes] for _ in range(rounds)]
    return [median(seconds) for seconds in zip(*timings, strict=True)]


def against_stock(path: Path, settings: ModelSettings, given: argparse.Namespace) -> None:
    start = given.context
    both = [filled(path, settings, tokens(start), ours=ours) for ours in (True, False)]
    weights = sum(t.n_elements for t in gguf.GGUFReader(path).tensors if len(t.shape) == 2)
    limit = peak(both[0].threads)
    print(f"{path.name}, {both[0].kernels}, {both[0].threads} threads; median ms")
    print(f"The peak is AVX2's, for bytes: {limit / 1e9:.0f} G multiply-adds a second")
    print("rows    ours   stock  speed-up  of peak")
    for count in given.rows:
        rows = rows_of(tokens(start + count), start=start)
        ours, stock = medians([(context, rows) for context in both], given.rounds)
        share = weights * count / ours / limit
        print(f"{count:4} {ours * 1e3:7.1f} {stock * 1e3:7.1f} {stock / ours:8.2f}x {share:8.0%}")


def with_adapter(path: Path, settings: ModelSettings, given: argparse.Namespace) -> None:
    start = given.context
    context = filled(path, settings, tokens(start), ours=True)
    with tempfile.TemporaryDirectory() as folder:
        adapter = context.load_adapter(write_adapter(Path(folder) / "lora.gguf", path, given.lora))
    print(f"{path.name}, {context.kernels}, {context.threads} threads, rank {given.lora}; ms")
    print("rows  scored    bare  adapted   ratio")
    # A prompt's pass skips the output layer, so the adapter is a larger share of it.
    for count, scored in [*((count, True) for count in given.rows), (context.max_rows, False)]:
        both = [rows_of(tokens(start + count), 0, start, scored, one) for one in (None, adapter)]
        bare, adapted = medians([(context, rows) for rows in both], given.rounds)
        costs = f"{bare * 1e3:7.1f} {adapted * 1e3:8.1f} {adapted / bare:6.3f}x"
        print(f"{count:4} {count * scored:7} {costs}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kernels", default="auto", help="an instruction set")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--context", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64])
    parser.add_argument("--lora", type=int, metavar="RANK")
    given = parser.parse_args()
    context = given.context + LlamaContext.max_rows
    settings = ModelSettings(threads=given.threads, context=context, kernels=given.kernels)
    (with_adapter if given.lora else against_stock)(cache.resolve(given.model), settings, given)


if __name__ == "__main__":
    main()
