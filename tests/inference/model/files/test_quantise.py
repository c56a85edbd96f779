import hashlib

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from gnusnode.inference.model.files.quantise import quantise


def weights():
    """From integers, so that the input itself is the same everywhere."""
    draws = np.random.RandomState(5).randint(-1000, 1000, (4, 64, 960))
    return (draws.sum(axis=0) / 8192).astype(np.float32)


def restored(stored, kind):
    return quants.dequantize(stored, GGMLQuantizationType[kind])


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0"])
def test_the_search_loses_less_than_ggmls_own_rounding(kind):
    rows = weights()
    ours = restored(quantise(rows, kind), kind) - rows
    usual = restored(quants.quantize(rows, GGMLQuantizationType[kind]), kind) - rows
    assert (ours**2).mean() < 0.95 * (usual**2).mean()


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0"])
def test_empty_and_lopsided_blocks_survive(kind):
    rows = np.zeros((4, 32), np.float32)
    rows[1], rows[2, 7], rows[3] = 1e-30, -300, 0.25
    with np.errstate(divide="raise", invalid="raise"):
        stored = quantise(rows, kind)
    np.testing.assert_allclose(restored(stored, kind), rows, rtol=2e-3, atol=1e-20)


def test_the_bytes_ignore_how_rows_are_batched():
    rows = weights()
    one_by_one = np.concatenate([quantise(row[None], "Q5_0") for row in rows])
    assert one_by_one.tobytes() == quantise(rows, "Q5_0").tobytes()


def test_every_cpu_gets_these_bytes():
    stored = b"".join(quantise(weights(), kind).tobytes() for kind in ("Q4_0", "Q5_0", "Q8_0"))
    assert hashlib.sha256(stored).hexdigest()[:16] == "0084e910c58b94f9"
