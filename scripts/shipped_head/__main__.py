"""Makes the default model's MTP head again, from text that the model writes itself.

    python -m scripts.shipped_head write FOLDER --seed 1    # one for each core, each with a seed
    python -m scripts.shipped_head fit FOLDER

The folder takes 2 GB for each million tokens, and `fit` holds it all in memory.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
from rich.progress import track

from gnusnode.base.home import replace_file
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import HeadShape
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.inference.drafters.heads.scoring import first_guesses, score_of
from gnusnode.inference.drafters.heads.store import SHIPPED
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.llama.gguf_reader import OutputLayer
from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import DEFAULT_MODEL, ModelSettings
from gnusnode.inference.vtg.types import GraphScope
from gnusnode.teaching.heads.corpus import lay_out
from gnusnode.teaching.specialists.confidence import UNCORRECTED
from scripts.shipped_head.write import CONTEXT, Writer

TEXTS = 200  # in a file
RANK, WIDTH, SHORTLIST = 320, 512, 6144


def write(folder: Path, seed: int, tokens: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = load_model(ModelSettings(name=DEFAULT_MODEL, threads=1, context=CONTEXT))
    writer, written = iter(Writer(model, seed)), 0
    for number in itertools.count():
        texts = [*itertools.islice(writer, TEXTS)]
        arrays = {
            "tokens": np.concatenate([text.tokens for text in texts], dtype=np.int32),
            "sizes": np.array([[text.start, len(text.tokens)] for text in texts], np.int32),
            "hidden": np.concatenate([text.states for text in texts]),
        }
        replace_file(folder / f"{seed}-{number}.safetensors", safetensors.numpy.save(arrays))
        written += len(arrays["hidden"])
        print(f"{written:,} of {tokens:,} tokens", flush=True)
        if written >= tokens:
            return


def read(path: Path) -> Iterator[TrainingSample]:
    arrays, scope = safetensors.numpy.load_file(path), GraphScope("", "", "primary_draft")
    starts, ends = arrays["sizes"].T
    texts = np.split(arrays["tokens"], ends.cumsum()[:-1])
    states = np.split(arrays["hidden"], (ends - starts).cumsum()[:-1])
    for tokens, start, hidden in zip(texts, starts.tolist(), states, strict=True):
        free = np.arange(start, len(tokens), dtype=np.int32)
        if len(free) > 1:
            yield TrainingSample(RecordedAnswer(scope, tokens, start, free), hidden)


def fit(folder: Path, epochs: float) -> None:
    """The first file is held back, to calibrate the head."""
    from gnusnode.teaching.heads.distil import calibrate  # these two import torch
    from scripts.shipped_head.fit import STEP, descend

    path, fingerprint = cache.resolve_sound(DEFAULT_MODEL)
    layer = OutputLayer(path)
    held_back, *others = sorted(folder.glob("*.safetensors"))
    corpus = lay_out([sample for file in others for sample in read(file)], layer, RANK, SHORTLIST)
    shape = HeadShape(layer.width, RANK, WIDTH, corpus.shortlist)
    label = file_format.HeadMetadata("frozen_micro_mtp", None, fingerprint.hex(), shape)
    steps = int(epochs * len(corpus.at) / STEP)
    *_, weights = track(descend(label, corpus, steps), f"{len(corpus.at):,} tokens", total=steps)
    tensors = {**corpus.fixed, **weights, "calibration": UNCORRECTED}
    head = Head(file_format.encode(label, tensors), fingerprint, layer)
    results = [result for sample in read(held_back) for result in first_guesses(head, sample)]
    SHIPPED.write_bytes(file_format.encode(label, tensors | {"calibration": calibrate(results)}))
    print(score_of(head, results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("stage", choices=["write", "fit"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=2_000_000, help="of answers, to write")
    parser.add_argument("--epochs", type=float, default=5.5)
    options = parser.parse_args()
    if options.stage == "write":
        write(options.folder, options.seed, options.tokens)
    else:
        fit(options.folder, options.epochs)


if __name__ == "__main__":
    main()
