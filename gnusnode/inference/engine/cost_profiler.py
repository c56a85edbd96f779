"""Measuring the cost curve, once for each model, choice of kernels and number of threads."""

import itertools
import statistics
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import structlog

from gnusnode.base.constants import Json
from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.kernels import library
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.loading import Model
from gnusnode.inference.policy.costs import CONTEXT, FETCH_ROWS, CostCurve

log = structlog.get_logger()

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
ROUNDS, SMALL = 6, 8  # Small passes are cheap and matter most, so they are timed the most.
ENGINE_MS, ENGINE_ROW_MS = 0.2, 0.1  # drafting and sampling, beside the pass itself


def cost_key(model: Model) -> str:
    runtime = model.runtime
    key = f"{model.fingerprint.hex()[:16]} {runtime.kernels} {library.VERSION} {runtime.threads}"
    return f"{key} {model.settings.gpu_layers} {backend.gpu()}" if runtime.on_gpu else key


def load_costs(model: Model, path: Path) -> CostCurve:
    record = VersionedJsonFile(path, Json)
    with suppress(KeyError, TypeError, ValueError):
        if (stored := record.read()) and stored["for"] == cost_key(model):
            parts = stored["logits_ms"], stored["forced_ms"], stored["position_ms"]
            return CostCurve(tuple(stored["rows"]), tuple(stored["ms"]), *parts)
    wall, cpu = time.perf_counter(), time.thread_time()
    costs = measure(model.runtime)
    # A curve from a busy machine, as at boot, serves for now but is not worth keeping.
    quiet = time.thread_time() - cpu > 0.85 * (time.perf_counter() - wall)
    if quiet or model.runtime.kernels == "gpu":
        record.write({"for": cost_key(model)} | asdict(costs))
    log.info("cost curve measured", step_ms=round(costs(1), 1), row_ms=round(costs.row_ms, 2))
    return costs


def measure(runtime: LlamaContext) -> CostCurve:
    """The median of a few timings of each size, after a typical length of text."""
    start = min(CONTEXT, runtime.context - SIZES[-1]) if runtime.can_rewind else 0
    # The thread's own time leaves out what other programs take, but also the wait for a GPU.
    clock = time.perf_counter if runtime.kernels == "gpu" else time.thread_time

    def timed(first: int, rows: int, scored: int) -> float:
        runtime.truncate(0, first)
        end = first + rows
        batch = [
            Row(at % runtime.vocab_size, at, (0,), at >= end - scored, searched=True)
            for at in range(first, end)
        ]
        began = clock()
        runtime.run(batch)
        return 1000 * (clock() - began)

    for first in range(0, start, runtime.max_rows):
        timed(first, min(runtime.max_rows, start - first), 0)
    timings: dict[int, list[float]] = {rows: [] for rows in SIZES}
    unscored, forced = [], []
    for number in range(ROUNDS):
        timed(start, 1, 0)  # After a large pass, llama.cpp builds its graph again.
        unscored.append(timed(start, 1, 0))
        for rows in SIZES:
            if rows <= SMALL or number % 3 == 0:
                timings[rows].append(timed(start, rows, rows))
            if rows == SMALL:
                forced.append((timings[rows][-1] - timed(start, rows, 1)) / (rows - 1))
    far, near = (min(timed(first, SMALL, 0) for _ in range(ROUNDS)) for first in (start, 0))
    position_ms = max(far - near, 0.0) / start / (SMALL + FETCH_ROWS) if start else 0.0
    runtime.truncate(0, 0)
    ms = smooth([statistics.median_low(timings[rows]) for rows in SIZES])
    whole = [
        round(each + ENGINE_MS + ENGINE_ROW_MS * rows, 3)
        for rows, each in zip(SIZES, ms, strict=True)
    ]
    logits_ms = max(min(timings[1]) - min(unscored), 0.0)  # Noise only ever adds time.
    curve = CostCurve(SIZES, tuple(whole), min(logits_ms, ms[0] / 2))
    # A forced row is neither scored, nor drafted, nor sampled.
    forced_ms = max(statistics.median(forced), 0.0) + ENGINE_ROW_MS
    return replace(curve, forced_ms=min(forced_ms, curve.row_ms / 2), position_ms=position_ms)


def smooth(ms: list[float]) -> list[float]:
    """Keep each row's cost near the typical one, or sizes that only measured fast would win."""
    points = list(zip(SIZES, ms, strict=True))
    slopes = [(b - a) / (n - m) for (m, a), (n, b) in itertools.combinations(points, 2)]
    slope = max(statistics.median(slopes), 0.0)
    # The second row really is cheap, since a step waits for memory and not for arithmetic.
    least = {rows: slope / (4 if rows == 2 else 2) for rows in SIZES}
    step = min(each - least[2] * (rows - 1) for rows, each in points)
    curve = [max(step, 0.75 * min(ms))]  # Noise in the large passes can make the slope absurd.
    for (before, _), (rows, each) in itertools.pairwise(points):
        low, high = (curve[-1] + row_ms * (rows - before) for row_ms in (least[rows], 2 * slope))
        curve.append(min(max(each, low), high))
    return curve
