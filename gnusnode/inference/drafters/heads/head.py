"""A loaded head: its weights quantised, and its token vectors taken from the model."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gnusnode.base.errors import ModelError
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import matrices
from gnusnode.inference.drafters.heads.native import NativeHead
from gnusnode.inference.drafters.heads.recent_answers import Ints
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.kernels.library import NoKernels
from gnusnode.inference.model.kernels.matrix import Matrix
from gnusnode.inference.model.llama.gguf_reader import OutputLayer
from gnusnode.inference.policy.calibration import log_odds, sigmoid

LEAST_PROBABILITY = 1e-4  # that a head's stored calibration tells from 0, or from 1
_RARE_WORDS = 1024  # vectors kept for tokens beyond the shortlist
_AT_ONCE = 128  # tokens to project, which bounds the memory that loading takes


class Head:
    """A head ready for inference. It implements `architecture.Weights` on numpy."""

    xp = np

    def __init__(self, data: bytes, fingerprint: bytes, embeddings: OutputLayer) -> None:
        """Raises `ModelError`, as `file_format.decode` does."""
        self.label, tensors = file_format.decode(data)
        if self.label.model != fingerprint.hex():
            raise ModelError(
                f"it was trained for model {self.label.model[:12]}, "
                f"and this node runs {fingerprint.hex()[:12]}"
            )
        self.hash = hashlib.sha256(data).hexdigest()
        self.size_bytes = len(data)
        self.vocab_size = embeddings.count
        self.shortlist: Ints = tensors["shortlist"]
        known = self.shortlist.min() >= 0 and self.shortlist.max() < embeddings.count
        if not known or self.label.shape.hidden != embeddings.width:
            raise ModelError("its sizes do not fit the model that it names")
        self._embeddings = embeddings
        self._basis = Matrix(tensors["word.basis"].T.astype(np.float32))
        self._matrices = {
            name: Matrix(tensors[name].astype(np.float32))
            for name in matrices(self.label.shape, self.label.denoiser)
        }
        rest = tensors.keys() - {"word.basis", "shortlist", *self._matrices}
        self._tables = {name: tensors[name].astype(np.float32) for name in rest}
        self._slope, self._offset = self["calibration"].tolist()
        self._words = self._project(self.shortlist)
        self._matrices["words"] = Matrix(self._words)
        self._slots = np.full(embeddings.count, -1, np.int16)
        self._slots[self.shortlist] = np.arange(len(self.shortlist))
        self._rare: dict[int, Floats] = {}
        self.native: NativeHead | None = None
        with suppress(NoKernels):
            self.native = NativeHead(
                self.label.shape,
                self._matrices,
                {**self._tables, "shortlist": self.shortlist, "slots": self._slots},
            )

    def __getitem__(self, name: str) -> Floats:
        return self._tables[name]

    def apply(self, name: str, x: Floats) -> Floats:
        product = self._matrices[name] @ x.reshape(-1, x.shape[-1])
        return product.reshape(*x.shape[:-1], -1)

    def dropout(self, x: Floats) -> Floats:
        return x

    def vector(self, token: int) -> Floats:
        slot = self._slots[token]
        vector: Floats = self._words[slot] if slot >= 0 else self._rare_vectors([token])[0]
        return vector

    def vectors(self, tokens: Sequence[int]) -> Floats:
        slots = self._slots[tokens]
        vectors: Floats = self._words[slots]
        if rare := np.flatnonzero(slots < 0).tolist():
            vectors[rare] = self._rare_vectors([tokens[at] for at in rare])
        return vectors

    def calibrated(self, probability: float) -> float:
        """The chance of being right: sigmoid(slope * logit(probability) + offset)."""
        odds = self._slope * log_odds(probability, LEAST_PROBABILITY) + self._offset
        return sigmoid(odds)

    def _rare_vectors(self, tokens: list[int]) -> list[Floats]:
        if len(self._rare) >= _RARE_WORDS:
            self._rare = {}
        known = self._rare  # A head under evaluation is used by two threads.
        if new := list({token for token in tokens if token not in known}):
            known.update(zip(new, self._project(np.array(new)), strict=True))
        return [known[token] for token in tokens]

    def _project(self, tokens: Ints) -> Floats:
        parts = (tokens[at : at + _AT_ONCE] for at in range(0, len(tokens), _AT_ONCE))
        mean = self["word.mean"]
        return np.concatenate([self._basis @ (self._embeddings(part) - mean) for part in parts])
