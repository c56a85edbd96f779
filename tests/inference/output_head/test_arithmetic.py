"""The output head's arithmetic is accurate, and has the same bits on every instruction set."""

import os
import subprocess
import sys

import numpy as np
from numpy._core._multiarray_umath import __cpu_dispatch__

from gnusnode.inference.output_head import arithmetic

DIGEST = """
import hashlib, numpy as np
from gnusnode.inference.output_head import arithmetic as a
random = np.random.default_rng(0)
matrix = a.QuantisedMatrix.of(random.random((1024, 90), np.float32) - 0.5)
scores = matrix.times((random.random((40, 1024)) * 8 - 4).astype(np.float16))
print(hashlib.sha256(a.log_sum_exp(scores).tobytes() + a.softmax(scores[0]).tobytes()).hexdigest())
"""


def test_exp_and_log_are_accurate():
    x = np.linspace(-600, 600, 5001)
    np.testing.assert_allclose(arithmetic.exp(x), np.exp(x), rtol=1e-7)
    np.testing.assert_allclose(arithmetic.log(np.exp(x)), x, atol=1e-7)


def test_the_bits_are_the_same_without_the_cpus_wider_instructions():
    oldest = {
        "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
        "OPENBLAS_CORETYPE": "Nehalem",
    }
    digests = {
        subprocess.check_output([sys.executable, "-c", DIGEST], env=os.environ | extra)
        for extra in ({}, oldest)
    }
    assert len(digests) == 1
