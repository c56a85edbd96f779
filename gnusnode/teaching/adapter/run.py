"""The stage of teaching that needs torch: the adapter, and an MTP head for it."""

import gc
import time
from dataclasses import replace
from pathlib import Path

import torch

from gnusnode import __version__
from gnusnode.base.constants import MB
from gnusnode.base.errors import ModelError
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.llama.threads import default_threads
from gnusnode.inference.model.lora import LoraWeights
from gnusnode.inference.model.sentence_encoder import ENCODER_BYTES
from gnusnode.teaching.adapter.base_model import check_teachable, load_base_model
from gnusnode.teaching.adapter.fit import Fitter
from gnusnode.teaching.adapter.head import read_answers, train_head
from gnusnode.teaching.adapter.layers import Arithmetic
from gnusnode.teaching.adapter.schedule import Schedule
from gnusnode.teaching.adapter.trainer import Trainer, adapter_bytes
from gnusnode.teaching.dataset import Dataset
from gnusnode.teaching.specialists.card import recurring_runs
from gnusnode.teaching.steps import SpecialistVersion, Teaching
from gnusnode.teaching.workspace import ScratchNode

OUTPUT_HEAD_BYTES, MTP_HEAD_BYTES = 2 * MB, 8 * MB  # more than each adds to a specialist's file
MTP_HEAD_S = 240  # at most


def train(
    run: Teaching, blank: SpecialistVersion, dataset: Dataset, until: float
) -> SpecialistVersion:
    """The version with an adapter. Raises `ModelError` if there can be none."""
    path, room = Path(run.served.settings.name), run.served.free_bytes
    check_teachable(header := read_header(path))
    if (size := adapter_bytes(header) + OUTPUT_HEAD_BYTES) > room:
        raise ModelError(
            f"It takes {size / MB:.1f} MB, and specialists.budget_mb leaves {room / MB:.1f}. "
            "Remove a specialist, or raise the budget."
        )
    schedule = Schedule.of(dataset.sequences)
    weights, steps = _fit(run, path, schedule, until)
    gc.collect()  # The network has cycles, and the engine needs its memory.
    if not steps:
        raise ModelError("The time ran out before training began. Give it more --minutes.")
    if steps < len(schedule.batches):
        run.say(
            f"There was time for {steps} of {len(schedule.batches)} steps. "
            "More --minutes may make it better."
        )
    drafts = recurring_runs([sequence.answer for sequence in dataset.sequences])
    card = replace(blank.card, omitted=dataset.omitted, drafts=drafts, report={"steps": steps})
    return replace(blank, card=card, adapter=weights)


def _fit(run: Teaching, path: Path, schedule: Schedule, until: float) -> tuple[LoraWeights, int]:
    torch.set_num_threads(run.served.settings.threads or default_threads())
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    release_and_model = f"{__version__} {run.served.fingerprint}".encode()
    checkpoints = run.space.checkpoints(release_and_model + schedule.digest())
    run.progress(f"Loading the model for training on the {device.type.upper()}", 0, 1)
    torch.set_flush_denormal(True)
    try:
        arithmetic = Arithmetic.fastest(device)
        base = load_base_model(path, device, arithmetic.dtype)
        trainer = Trainer(base, arithmetic.int8_gradients)
        steps = Fitter(trainer, schedule, checkpoints, run.progress, run.say).run(until)
    except torch.OutOfMemoryError:
        raise ModelError(
            "The GPU has too little free memory. To train on the CPU, set "
            "CUDA_VISIBLE_DEVICES to nothing."
        ) from None
    finally:
        torch.set_flush_denormal(False)  # The engine's threads would inherit it.
    return trainer.adapter(), steps


async def with_mtp_head(
    run: Teaching, node: ScratchNode, version: SpecialistVersion, dataset: Dataset
) -> SpecialistVersion:
    """If time and room are left, and if it drafts what the lookups do not."""
    path = version.write(run.space.scratch / "adapted.gguf")
    size = path.stat().st_size - (ENCODER_BYTES if version.card.needs_encoder else 0)
    if size + MTP_HEAD_BYTES > run.served.free_bytes:
        return version
    until = min(run.after(0.9), time.monotonic() + MTP_HEAD_S)
    samples = await read_answers(node.engine, path, dataset.sequences, until, run.progress)
    head = train_head(samples, node.engine.model, run.space.scratch, until, run.progress)
    return replace(version, card=replace(version.card, head=head))
