"""The real all-minilm. Run with an instruction set's name, this prints its vectors' digest."""

import hashlib
import math
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gnusnode.base.errors import ModelError
from gnusnode.inference.model import sentence_encoder
from gnusnode.inference.model.embedding import EmbeddingModel
from gnusnode.inference.model.kernels import library, matrix
from gnusnode.inference.model.sentence_encoder import SentenceEncoder, load_encoder

VECTORS = "5839dc2b91bebe59"  # of those of `TEXTS`. Stored heads depend on them
TEXTS = [
    "",
    "I lost my card yesterday, what should I do?",
    "Two cafés au lait & a croissant: $7.50 \N{THUMBS UP SIGN}",
    "Wo ist mein Paket?\tEs sollte längst\u00a0da sein.\n",
    "我想退货。 한국어 नमस्ते",
    f"The code is {'b' * 101}, un\u200bbroken.",
    "This goes on for longer than the encoder reads. " * 40,
]


def digest(vectors):
    return hashlib.sha256(b"".join(each.tobytes() for each in vectors)).hexdigest()[:16]


def command_for(instruction_set):
    return [sys.executable, "-m", "tests.inference.model.test_sentence_encoder", instruction_set]


@pytest.fixture(scope="module")
def references():
    with closing(EmbeddingModel.load("all-minilm", threads=1)) as model:
        return [model.embed(text, truncate=True) for text in TEXTS]


def test_vectors_and_token_counts_are_llama_cpps(references):
    for text, reference in zip(TEXTS, references, strict=True):
        assert len(load_encoder().tokenize(text)) == reference.tokens
        assert load_encoder().encode(text) @ reference.vector > 0.999
    assert len(load_encoder().data) == sentence_encoder.ENCODER_BYTES


def test_it_works_without_the_kernels(references, monkeypatch):
    data = load_encoder().data
    monkeypatch.setattr(matrix, "load", lambda: library.load("no such set"))
    assert SentenceEncoder(data).encode(TEXTS[1]) @ references[1].vector > 0.999


@pytest.mark.parametrize("name", library.cpu_sets())
def test_every_instruction_set_and_thread_gives_the_same_bytes(name, monkeypatch):
    data = load_encoder().data
    monkeypatch.setattr(matrix, "load", lambda: library.load(name))
    with ThreadPoolExecutor(4) as pool:
        assert digest(pool.map(SentenceEncoder(data).encode, TEXTS)) == VECTORS


def test_numpys_plainest_code_on_several_threads_gives_the_same_bytes():
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(found), "OPENBLAS_NUM_THREADS": "3"}
    printed = subprocess.check_output(command_for("auto"), env=os.environ | plain, text=True)
    assert printed.split() == [VECTORS]


@pytest.mark.parametrize("error", [-1e-13, 1e-13])
def test_a_libm_that_is_off_by_hundreds_of_ulps_makes_the_same_tables(error, monkeypatch):
    for name, right in ("exp", math.exp), ("erfc", math.erfc):
        monkeypatch.setattr(math, name, lambda x, right=right: right(x) * (1 + error))
    again = runpy.run_path(sentence_encoder.__file__)
    for table in "_DECAY", "_NORMAL_CDF":
        assert np.array_equal(again[table], getattr(sentence_encoder, table))


@pytest.mark.parametrize("piece", ["a ", "a", "\u0301", "\ud800", "\x00", "zq" * 50 + " "])
def test_any_text_gives_a_vector_from_its_start_alone(piece):
    vector = load_encoder().encode(piece * 10**5)
    assert np.linalg.norm(vector) == pytest.approx(1)
    assert np.array_equal(vector, load_encoder().encode(piece * 10**5 + " the end"))


def test_no_other_bytes_are_read_as_an_encoder():
    with pytest.raises(ModelError, match="damaged"):
        SentenceEncoder(load_encoder().data[:-1] + b"?")


if __name__ == "__main__":
    matrix.load = lambda: library.load(sys.argv[1])
    print(digest(map(load_encoder().encode, TEXTS)))
