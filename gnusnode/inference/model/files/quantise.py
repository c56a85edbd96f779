"""Round weights into ggml's block formats, to the same bytes on every CPU.

Nodes share what they learn only if their model files are equal. llama.cpp's quantiser is built for
the CPU at hand, where a compiler may fuse or reorder float operations. This one uses only single
IEEE operations, in a fixed order.
"""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from gnusnode.inference.model.files.names import TensorType
from gnusnode.inference.model.forward import Floats

BLOCK = 32

# How far from the last level a block's largest weight may land. The usual rounding tries only 0.
_STRETCHES = (0.0, -0.2, 0.2, -0.4, 0.4, -0.6, 0.6, -0.8, 0.8, -1.0, 1.0)
_TINY = np.float32(1e-15)

Bytes = NDArray[np.uint8]


def quantise(rows: Floats, kind: TensorType) -> NDArray[Any]:
    """The stored form of each row. Fastest on some 50,000 weights, which fit a CPU cache."""
    if kind == "F16":
        return rows.astype(np.float16)
    if kind == "Q8_0":
        return quants.quantize(rows, GGMLQuantizationType.Q8_0)
    scales, levels = _fit(rows.reshape(-1, BLOCK), half_range=16 if kind == "Q5_0" else 8)
    fields: list[NDArray[Any]] = [scales.astype("<f2").reshape(-1, 1).view(np.uint8)]
    if kind == "Q5_0":
        fields.append(np.packbits(levels >> 4, axis=1, bitorder="little"))
    fields.append(levels[:, :16] & 15 | levels[:, 16:] << 4)
    return np.concatenate(fields, axis=1).reshape(len(rows), -1)


def _fit(blocks: Floats, half_range: int) -> tuple[Floats, Bytes]:
    """Each block's scale and unsigned levels, with the least error among the scales tried."""
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)[:, 0]
    peaks[np.abs(peaks) < _TINY] = 1
    # One block a column: numpy sums down columns row by row, whatever its vector width.
    weights = np.ascontiguousarray(blocks.T)
    squares = weights * weights
    importance = np.sqrt(squares + squares.sum(axis=0) / BLOCK)
    weighted = importance * weights

    def levels_at(stretch: Floats | np.float32) -> Floats:
        levels: Floats = weights * (-(half_range + stretch) / peaks)
        return np.rint(levels, out=levels).clip(-half_range, half_range - 1, out=levels)

    stretches = np.array(_STRETCHES, np.float32)
    scales = np.empty((len(stretches), len(blocks)), np.float32)
    explained = np.empty_like(scales)
    for trial, stretch in enumerate(stretches):
        levels = levels_at(stretch)
        agreement = (weighted * levels).sum(axis=0)
        levels *= levels
        levels *= importance
        scales[trial] = agreement / np.maximum(levels.sum(axis=0), _TINY)  # least squares
        explained[trial] = scales[trial] * agreement
    best = explained.argmax(axis=0)
    unsigned = (levels_at(stretches[best]) + half_range).astype(np.uint8)
    return scales[best, np.arange(len(blocks))], np.ascontiguousarray(unsigned.T)
