"""Which kernels run a model. They round differently, so a node keeps its choice."""

import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import llama_cpp
import numpy as np
import structlog

import gnusnode
from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.model.forward import Floats, Row
from gnusnode.inference.model.kernels import plan
from gnusnode.inference.model.kernels.library import NoKernels
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.settings import ModelSettings

log = structlog.get_logger()

MAX_DISTANCE = 0.3  # rounding gives about a quarter of this, and a wrong kernel about 1
CLEARLY_FASTER = 1.2
_TIMINGS = 5
_CUTS = (0, 1, 3, 8)  # passes of 1, 2 and 5 rows, as in decoding
_SCORED = _CUTS[-1]


@dataclass(frozen=True)
class SelfTestResult:
    """The logits and the time of a few fixed passes."""

    logits: Floats
    exact: bool  # whether one long pass and several short ones gave the same bytes
    seconds: float  # for the short ones, of this thread's time, which other programs hardly change

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.logits.tobytes()).hexdigest()

    def distance(self, reference: "SelfTestResult") -> float:
        """The difference, as a share of what tells the reference's rows apart. NaN if broken."""
        with np.errstate(all="ignore"):
            error = _centred(self.logits - reference.logits)
            return float(error.std() / _centred(reference.logits).std())


@dataclass(frozen=True)
class KernelChoice:
    """The outcome of the self-test, as `kernels.json` stores it."""

    fallback: str | None  # why our kernels do not run
    exact: bool
    digest: str = ""  # of the probe's logits on our kernels, which passed the self-test
    circumstances: tuple[object, ...] = ()


def open_context(
    path: Path, settings: ModelSettings, *, sequences: int = 64, record: Path | None = None
) -> LlamaContext:
    """Load a model on the best kernels for it. `record` keeps the choice across restarts."""
    obstacle = _obstacle(settings)
    circumstances = _circumstances(path, settings, obstacle)
    file = VersionedJsonFile(record, KernelChoice) if record else None
    kept = file.read() if file else None
    if kept and kept.circumstances != circumstances:
        kept = None
    context, choice = _Chooser(path, settings, sequences, timed=bool(file)).open(obstacle, kept)
    choice = replace(choice, circumstances=circumstances)
    if file and choice != kept:
        file.write(choice)
    if settings.gpu_layers and not context.on_gpu:
        log.warning("model.gpu_layers is ignored: llama.cpp finds no GPU, or was built for none")
    context.release_file()
    context.fallback, context.exact = choice.fallback, choice.exact
    return context


def _obstacle(settings: ModelSettings) -> str | None:
    if settings.gpu_layers and backend.gpu():
        return f"model.gpu_layers puts the model on {backend.gpu()}"
    if settings.kernels == "stock":
        return "model.kernels is stock"
    try:
        plan.check(settings.kernels)
    except NoKernels as error:
        return str(error)
    return None


def _circumstances(path: Path, settings: ModelSettings, obstacle: str | None) -> tuple[object, ...]:
    """If any of these changes, the choice is made anew."""
    try:
        size = path.stat().st_size
    except OSError:
        size = 0  # loading it will name the cause
    versions = [gnusnode.__version__, llama_cpp.__version__]
    return (path.name, size, settings.kernels, settings.gpu_layers, obstacle, *versions)


@dataclass(frozen=True)
class _Chooser:
    """Never holds two contexts at once: a small device has memory for one."""

    path: Path
    settings: ModelSettings
    sequences: int
    timed: bool  # speed may decide only where the choice is kept, or restarts would change answers

    def open(
        self, obstacle: str | None, kept: KernelChoice | None
    ) -> tuple[LlamaContext, KernelChoice]:
        if kept and kept.fallback:
            return self._open(lambda _: kept, ours=False)
        if obstacle:
            return self._open_stock(obstacle)
        if kept:
            try:
                return self._open(lambda context: _confirm(context, kept), ours=True)
            except NoKernels:
                pass  # another build or CPU: it takes the whole test
        small = replace(self.settings, context=LlamaContext.max_rows)
        with closing(LlamaContext(self.path, small, 1, ours=False)) as stock:
            reference = probe(stock)
        try:
            return self._open(lambda context: self._test(context, reference), ours=True)
        except NoKernels as error:
            return self._open_stock(str(error))

    def _open(
        self, judge: Callable[[LlamaContext], KernelChoice], *, ours: bool
    ) -> tuple[LlamaContext, KernelChoice]:
        with ExitStack() as on_failure:
            context = LlamaContext(self.path, self.settings, self.sequences, ours=ours)
            on_failure.callback(context.close)
            choice = judge(context)
            on_failure.pop_all()
        return context, choice

    def _open_stock(self, why: str) -> tuple[LlamaContext, KernelChoice]:
        return self._open(
            lambda stock: KernelChoice(why, probe(stock, thorough=True).exact), ours=False
        )

    def _test(self, context: LlamaContext, reference: SelfTestResult) -> KernelChoice:
        ours = probe(context)
        assert context.plan
        if not context.plan.shared.packed:
            raise NoKernels("they cover none of this model's tensor types")
        if not ours.distance(reference) <= MAX_DISTANCE:
            raise NoKernels("they failed the self-test: their logits are not llama.cpp's")
        exact = ours.exact if context.plan.covers_all else probe(context, thorough=True).exact
        if reference.exact and not exact:
            raise NoKernels("they are not exact on this model, and llama.cpp's are")
        if self.timed and reference.exact == exact and _slower(context, ours, reference):
            raise NoKernels("llama.cpp's are faster on this CPU")
        return KernelChoice(None, exact, ours.digest)


def _confirm(context: LlamaContext, kept: KernelChoice) -> KernelChoice:
    ours = probe(context)
    if ours.digest != kept.digest or (kept.exact and not ours.exact):
        raise NoKernels("their logits have changed")
    return kept


def _slower(context: LlamaContext, first: SelfTestResult, reference: SelfTestResult) -> bool:
    limit = reference.seconds * CLEARLY_FASTER
    return first.seconds > limit and all(probe(context).seconds > limit for _ in range(_TIMINGS))


def probe(context: LlamaContext, *, thorough: bool = False) -> SelfTestResult:
    """Uses sequence 0, and leaves it empty. A thorough probe runs the longest pass there is."""
    length = context.max_rows if thorough else _SCORED
    rows = [Row((1000 + 37 * i) % context.vocab_size, i, (0,), i < _SCORED) for i in range(length)]
    whole = context.run(rows).logits.copy()
    context.truncate(0, 0)
    started = time.thread_time()
    parts = [context.run(rows[first:end]).logits.copy() for first, end in pairwise(_CUTS)]
    seconds = time.thread_time() - started
    context.truncate(0, 0)
    return SelfTestResult(whole, np.concatenate(parts).tobytes() == whole.tobytes(), seconds)


def _centred(logits: Floats) -> Floats:
    """Without each row's level, which softmax ignores, or each token's, which needs no context."""
    by_row: Floats = logits - logits.mean(axis=1, keepdims=True)
    centred: Floats = by_row - by_row.mean(axis=0)
    return centred
