from typing import NamedTuple

import pytest

from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.scheduler import schedule

CPU = CostCurve((1, 2, 32), (10.0, 12.0, 72.0))
STEEP = CostCurve((1, 2, 32), (10.0, 17.0, 227.0))
FLAT = CostCurve((1, 2, 32), (10.0, 10.01, 10.31))
BUMPY = CostCurve((1, 2, 5, 8, 9, 32), (10.0, 16.0, 30.0, 30.0, 36.0, 100.0))


class Node(NamedTuple):
    survival: float
    rows: int = 1
    rollback_weight: float = 1.0


def chain(chance, **fields):
    return [Node(chance**depth, **fields) for depth in range(1, 32)]


def kept(nodes, costs, room=32):
    return len(schedule(nodes, costs, rows=1, answers=1, room=room))


@pytest.mark.parametrize("costs", [CPU, STEEP, FLAT, BUMPY])
@pytest.mark.parametrize("chance", [0.1, 0.5, 0.8, 0.97])
def test_the_prefix_has_the_most_expected_tokens_a_millisecond(costs, chance):
    nodes = chain(chance)
    rates = [(1 + sum(node.survival for node in nodes[:n])) / costs(1 + n) for n in range(32)]
    assert kept(nodes, costs) == rates.index(max(rates))


def test_a_guess_that_cannot_pay_is_not_scheduled():
    assert kept([Node(CPU.break_even - 0.01)], CPU) == 0
    assert kept([Node(CPU.break_even + 0.01)], CPU) == 1


def test_forced_tokens_are_a_risk_only_behind_a_doubtful_guess():
    assert kept([Node(0.95, rows=9)], CPU) == 1
    assert kept([Node(0.4, rows=9)], CPU) == 0


def test_a_heavier_rollback_weight_shortens_the_draft():
    assert kept(chain(0.8, rollback_weight=3), CPU) < kept(chain(0.8), CPU)


def test_a_lighter_one_lengthens_it():
    assert kept(chain(0.8, rollback_weight=0.3), CPU) > kept(chain(0.8), CPU) + 1


def test_a_curve_that_noise_made_too_steep_still_stops_a_draft_after_a_prompt():
    noisy = CostCurve((1, 8, 32), (10.0, 24.0, 140.0))
    assert len(schedule(chain(0.7), noisy, rows=60, answers=1, room=32)) in range(1, 6)


def test_the_room_in_the_pass_is_never_exceeded():
    assert kept(chain(0.99, rows=2), FLAT, room=7) == 3


def test_guesses_are_drawn_only_while_they_may_pay():
    nodes = iter(chain(0.5))
    assert kept(nodes, CPU) + 1 + len(list(nodes)) == 31
