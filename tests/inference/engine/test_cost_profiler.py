import itertools
import time
from random import Random

import pytest

from gnusnode.base.home import VersionedJsonFile
from gnusnode.inference.engine.cost_profiler import SIZES, cost_key, load_costs, measure, smooth


def row_costs(ms):
    points = itertools.pairwise(zip(SIZES, ms, strict=True))
    return [(b - a) / (n - m) for (m, a), (n, b) in points]


@pytest.mark.parametrize("row_ms", [0, 2, 9])
def test_a_clean_curve_is_left_as_it_is(row_ms):
    ms = [10 + row_ms * rows for rows in SIZES]
    assert smooth(ms) == pytest.approx(ms)


def test_a_cheap_second_row_does_not_make_the_step_look_cheaper():
    ms = [9.6, 10.2, 11.9, 14.2, 18.8, 23.4, 33, 42.5, 61, 80]
    assert smooth(ms) == pytest.approx(ms)


def test_noise_makes_no_row_look_free():
    noisy = [14.5, 17.0, 20.0, 23.3, 23.3, 23.3, 40.5, 51.4, 74.6, 95.7]
    second, *others = row_costs(smooth(noisy))
    assert second > 0.5 and min(others) > 1


def test_no_noise_makes_a_pass_free_or_a_larger_one_cheaper():
    random = Random(0)
    for _ in range(500):
        ms = smooth([(6 + 2 * rows) * random.choice([1, 1, 3, 20]) for rows in SIZES])
        assert ms[0] >= 6 and ms == sorted(ms)


def test_what_a_forced_token_saves_is_not_hidden_by_the_large_pass_before_it(monkeypatch):
    class Runtime:
        """A pass takes 1 ms more after a large one, as when llama.cpp builds its graph again."""

        context, max_rows, vocab_size, can_rewind, kernels = 512, 128, 100, True, "avx2"
        ms = last = 0

        def truncate(self, sequence, length):
            pass

        def run(self, rows):
            self.ms += 4 + len(rows) + 1.5 * rows[-1].scored + (self.last > 16)
            self.last = len(rows)

    runtime = Runtime()
    monkeypatch.setattr(time, "thread_time", lambda: runtime.ms / 1000)
    assert measure(runtime).logits_ms == pytest.approx(1.5)


def test_a_stored_curve_is_used_only_for_the_same_model_kernels_and_threads(model, tmp_path):
    record = VersionedJsonFile(tmp_path / "costs.json", dict)
    stored = {"rows": [1, 2, 4], "ms": [1, 2, 4], "logits_ms": 0, "forced_ms": 0, "position_ms": 0}
    record.write(stored | {"for": cost_key(model)})
    assert load_costs(model, record.path).rows == (1, 2, 4)
    record.write(stored | {"for": "another model"})
    assert load_costs(model, record.path).rows == SIZES
