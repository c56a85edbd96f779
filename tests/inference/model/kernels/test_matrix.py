import gguf
import numpy as np
import pytest

from gnusnode.inference.model.kernels import matrix
from gnusnode.inference.model.kernels.library import NoKernels
from gnusnode.inference.model.kernels.matrix import Matrix, pack

# Where each type's blocks keep their half floats, which random bytes would make infinite.
HALVES = {"Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0]}
HALVES |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", HALVES)
def test_packing_keeps_the_weights_that_gguf_reads(kernels, name):
    kind, lines, columns = gguf.GGMLQuantizationType[name], 11, 512
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (lines * columns // width, size), np.uint8)
    for offset in HALVES[name]:
        blocks[:, offset + 1] = blocks[:, offset + 1] & 0x87 | 0x20
    wanted = gguf.quants.dequantize(blocks, kind).reshape(lines, columns)

    packed, got = pack(kernels, kind, lines, columns, blocks.tobytes()), np.empty_like(wanted)
    for line in range(lines):
        kernels.matrix_line(packed.ctypes.data, line, got[line].ctypes.data)

    # A K-quant's two levels of scales are multiplied out, and rounded to half precision.
    assert np.abs(got - wanted).max() <= (np.abs(wanted).max() / 1000 if "K" in name else 0)


def test_packing_refuses_what_is_not_covered(kernels):
    with pytest.raises(ValueError, match="ggml type 1"):
        pack(kernels, gguf.GGMLQuantizationType.F16, 8, 32, bytes(512))


@pytest.mark.parametrize(("lines", "columns"), [(1, 1), (13, 70), (256, 960)])
def test_a_matrix_multiplies_a_vector_or_several(lines, columns):
    weights, x = floats(lines, columns), floats(37, columns)
    product = Matrix(weights) @ x
    assert np.std(product - x @ weights.T) < 0.02 * np.std(x @ weights.T)
    assert np.allclose(Matrix(weights) @ x[5], product[5], atol=1e-4)
    assert (Matrix(weights) @ x[:0]).shape == (0, lines)


def test_a_matrix_takes_zeros_and_any_layout():
    weights, x = floats(8, 64), floats(64, 3).T
    weights[2] = 0
    product = Matrix(np.asfortranarray(weights)) @ x.astype(np.float64)
    assert np.array_equal(product, Matrix(weights) @ x.copy())
    assert not product[:, 2].any()
    assert not (Matrix(weights) @ np.zeros(64, np.float32)).any()


def test_a_matrix_refuses_a_vector_of_another_size():
    with pytest.raises(ValueError, match="8 by 64"):
        Matrix(floats(8, 64)) @ floats(32)


def test_a_matrix_works_without_the_kernels(monkeypatch):
    def missing():
        raise NoKernels

    monkeypatch.setattr(matrix, "load", missing)
    weights, x = floats(13, 70), floats(2, 70)
    assert np.allclose(Matrix(weights) @ x, x @ weights.T, atol=1e-4)
