"""Measuring the cost curve, once for each model, choice of kernels and number of threads."""

import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import structlog

from gnusnode.home import Record
from gnusnode.model.loading import Model
from gnusnode.model.passes import Row
from gnusnode.model.runtime import Runtime
from gnusnode.policy.costs import CostCurve

log = structlog.get_logger()

FORMAT = 1
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
ROUNDS = 3
CONTEXT = 192
ENGINE_MS, ENGINE_ROW_MS = 0.1, 0.05  # drafting and sampling, beside the pass itself


def cost_key(model: Model) -> str:
    return f"{model.fingerprint.hex()[:16]} {model.runtime.kernels} {model.runtime.threads}"


def load_costs(model: Model, path: Path) -> CostCurve:
    record = Record(path, FORMAT)
    with suppress(KeyError, TypeError, ValueError):
        if (stored := record.read()) and stored["for"] == cost_key(model):
            return CostCurve(tuple(stored["rows"]), tuple(stored["ms"]), stored["logits_ms"])
    wall, cpu = time.perf_counter(), time.thread_time()
    costs = measure(model.runtime)
    # A curve from a busy machine, as at boot, serves for now but is not worth keeping.
    quiet = time.thread_time() - cpu > 0.85 * (time.perf_counter() - wall)
    if quiet or model.runtime.kernels == "gpu":
        record.write({"for": cost_key(model)} | asdict(costs))
    log.info("cost curve measured", step_ms=round(costs(1), 1), row_ms=round(costs.row_ms, 2))
    return costs


def measure(runtime: Runtime) -> CostCurve:
    """The best of a few timings of each size, after a typical length of text."""
    start = min(CONTEXT, runtime.context - SIZES[-1]) if runtime.can_rewind else 0

    def timed(first: int, rows: int, scored: bool) -> float:
        runtime.truncate(0, first)
        batch = [
            Row(at % runtime.vocab_size, at, (0,), scored) for at in range(first, first + rows)
        ]
        began = time.perf_counter()
        runtime.run(batch)
        return 1000 * (time.perf_counter() - began)

    for first in range(0, start, runtime.max_rows):
        timed(first, min(runtime.max_rows, start - first), False)
    shapes = [(1, False), *((rows, True) for rows in SIZES)]
    blind, *ms = np.min([[timed(start, *shape) for shape in shapes] for _ in range(ROUNDS)], axis=0)
    runtime.truncate(0, 0)
    # Noise only ever adds time, and no pass costs more than a larger one.
    ms = np.minimum.accumulate(ms[::-1])[::-1]
    whole = ms + ENGINE_MS + ENGINE_ROW_MS * np.array(SIZES)
    return CostCurve(SIZES, tuple(whole.round(3).tolist()), max(float(ms[0] - blind), 0.0))
