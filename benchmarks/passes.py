"""What a pass costs on our kernels and on llama.cpp's: `python -m benchmarks.passes`.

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

from gnusnode.model.files import cache
from gnusnode.model.llama.context import LlamaContext
from gnusnode.model.settings import DEFAULT_MODEL, ModelSettings
from tests.model.kernels.compiling import compile_c
from tests.model.kernels.tiny import rows_of, tokens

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


def timed(context: LlamaContext, text: list[int], start: int) -> float:
    rows = rows_of(text, start=start)
    started = time.perf_counter()
    context.run(rows)
    seconds = time.perf_counter() - started
    context.truncate(0, start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--context", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64])
    given = parser.parse_args()

    path, start = cache.resolve(given.model), given.context
    settings = ModelSettings(threads=given.threads, context=start + 128)
    both = [LlamaContext(path, settings, 1, ours=ours) for ours in (True, False)]
    text = tokens(start + max(given.rows))
    for context in both:
        for first in range(0, start, context.max_rows):
            context.run(rows_of(text[: min(start, first + context.max_rows)], 0, first, False))

    weights = sum(t.n_elements for t in gguf.GGUFReader(path).tensors if len(t.shape) == 2)
    limit = peak(both[0].threads)
    print(f"{path.name}, {both[0].threads} threads, int8 peak {limit / 1e9:.0f} G/s; median ms")
    print("rows    ours   stock  speed-up  of peak")
    for rows in given.rows:
        rounds = [
            [timed(c, text[: start + rows], start) for c in both] for _ in range(given.rounds)
        ]
        ours, stock = map(median, zip(*rounds, strict=True))
        share = weights * rows / ours / limit
        print(f"{rows:4} {ours * 1e3:7.1f} {stock * 1e3:7.1f} {stock / ours:8.2f}x {share:8.0%}")


if __name__ == "__main__":
    main()
