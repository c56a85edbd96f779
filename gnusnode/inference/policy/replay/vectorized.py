"""`replay` for many policies at once.

A lane is one policy at one position. All lanes draw their next guess together and run the
scheduler's arithmetic on it, and a lane drops out where the scheduler would stop. Then each
policy's costs are added up over the positions where it would really have begun a pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gnusnode.base.constants import DrafterName
from gnusnode.inference.policy.costs import USUAL, AnswerShape, CostCurve
from gnusnode.inference.policy.decide import DecisionBatch, Flags
from gnusnode.inference.policy.decisions import MAX_BLOCK
from gnusnode.inference.policy.idle import Pause
from gnusnode.inference.policy.replay.single import HEAD, LOOKUPS, TREE, prompt_ms
from gnusnode.inference.policy.replay.trace import TracedGuess, TracedPosition
from gnusnode.inference.policy.weights import GUESSERS, Integers, Reals

_LOOKUP = np.array([name in LOOKUPS for name in GUESSERS])

NOWHERE = -1  # the last node: it stands for a missing child, and is never drawn
_NEVER = -100.0  # log-odds
_COLUMNS = {name: column for column, name in enumerate(GUESSERS)}

_NODE = np.dtype(
    [
        ("parent", np.int32),
        ("drafters", np.int8, 2),  # columns of GUESSERS: the best, and the runner-up
        ("odds", np.float64, 2),
        ("rows", np.int16),
        ("right", np.bool_),
        ("depth", np.int8),
        ("path", np.int8),  # a first child continues its parent's path; a second starts another
        ("children", np.int32, 2),
        ("asked", np.bool_, len(GUESSERS)),  # for the token after this one
    ]
)


@dataclass(frozen=True, eq=False)
class PackedTrace:
    """A trace's draft trees in one array. Node `i` is position `i`'s root; the guesses follow."""

    nodes: NDArray[np.void]
    positions: int
    guess_ms: Mapping[DrafterName, float]
    shape: AnswerShape

    @classmethod
    def of(
        cls,
        positions: tuple[TracedPosition, ...],
        guess_ms: Mapping[DrafterName, float],
        pause: Pause,
        shape: AnswerShape = USUAL,
    ) -> "PackedTrace":
        nodes = [_Node(None, position.rows, position.heads) for position in positions]
        for root, position in enumerate(positions):
            pause()
            first, paths = len(nodes), 1
            for guess in position.draft:
                above = root if guess.parent < 0 else first + guess.parent
                parent = nodes[above]
                path = paths if parent.children else parent.path
                paths += bool(parent.children)
                parent.children.append(len(nodes))
                nodes.append(_Node(guess, guess.rows, guess.heads, above, parent.depth + 1, path))
        nodes.append(_Node(None, 0, ()))
        records = np.empty(len(nodes), _NODE)
        for index, node in enumerate(nodes):
            pause()
            records[index] = node.record()
        return cls(records, len(positions), guess_ms, shape)


@dataclass
class _Node:
    guess: TracedGuess | None
    rows: int
    heads: tuple[DrafterName, ...]
    parent: int = NOWHERE
    depth: int = 0
    path: int = 0
    children: list[int] = field(default_factory=list)

    def record(self) -> tuple[object, ...]:
        guess = self.guess
        best = (guess.drafter, guess.odds) if guess else (GUESSERS[0], _NEVER)
        second = guess.runner_up if guess and guess.runner_up else best
        return (
            self.parent,
            (_COLUMNS[best[0]], _COLUMNS[second[0]]),
            (best[1], second[1]),
            self.rows,
            guess is not None and guess.right,
            self.depth,
            self.path,
            [*self.children, NOWHERE, NOWHERE][:2],
            [name in LOOKUPS or name in self.heads for name in GUESSERS],
        )


@dataclass(frozen=True, eq=False)
class ReplayCost:
    """What an answer costs under each policy."""

    ms: Reals
    rejected: Reals  # draft rows that were rolled back


def replay_batch(
    packed: PackedTrace, choices: DecisionBatch, costs: CostCurve, pause: Pause
) -> ReplayCost:
    lanes = _Lanes(packed, _tree_for_head(packed, choices), costs)
    live = np.arange(len(lanes.policy))
    while len(live):
        pause()
        live = lanes.draw(live)
    shape = (len(choices.depth), packed.positions)
    rows, scored = lanes.kept_rows, lanes.kept_rows - lanes.kept_forced
    passes_ms = lanes.price[rows] + costs.correction(rows, scored, packed.shape)
    each = np.stack([passes_ms + lanes.drafting_ms, lanes.kept_wrong])
    ms, rejected = _along_passes(each.reshape(2, *shape), 1 + lanes.kept_right.reshape(shape))
    return ReplayCost(ms - prompt_ms(int(lanes.fed[0]), costs, packed.shape), rejected)


def asks_heads(packed: PackedTrace, choices: DecisionBatch) -> Flags:
    """For each policy, whether it has any of the traced heads on."""
    enabled = _tree_for_head(packed, choices).enabled
    traced = np.array([name in packed.guess_ms for name in GUESSERS])
    asks: Flags = (enabled & traced & ~_LOOKUP).sum(axis=1) > 0
    return asks


class _Lanes:
    def __init__(self, packed: PackedTrace, choices: DecisionBatch, costs: CostCurve) -> None:
        self.nodes = nodes = {name: packed.nodes[name] for name in packed.nodes.dtype.names or ()}
        self.choices, self.costs = choices, costs
        # The first index of these two is 1 where heads are asked, and 0 where only lookups are.
        both = replace(choices, enabled=choices.enabled & _LOOKUP), choices
        self.chance = np.stack([_chances(packed, one) for one in both])
        self.ask_ms = np.stack([_ask_ms(packed, one) for one in both])
        self.policy, roots = np.divmod(
            np.arange(len(choices.depth) * packed.positions), packed.positions
        )
        count, paths = len(roots), int(nodes["path"].max()) + 1
        self.fed = nodes["rows"][roots].astype(np.int64)
        sizes = range(self.fed.max() + MAX_BLOCK + 1)
        self.price = np.array([costs(rows) for rows in sizes])
        self.cheapest_row = np.array([costs.cheapest_row(rows) for rows in sizes])
        # The frontier: for each path, its next node, that node's survival, and whether it forks.
        self.tip = np.full((count, paths), NOWHERE)
        self.survival = np.zeros((count, paths))
        self.forks = np.zeros((count, paths), np.bool_)
        self.leaves = np.ones(count, np.int64)
        # The scheduler's variables, and what they were at the best prefix so far.
        self.rows, self.kept_rows = self.fed.copy(), self.fed.copy()
        self.forced, self.kept_forced = self.fed - 1, self.fed - 1
        self.right, self.kept_right, self.wrong, self.kept_wrong = np.zeros((4, count), np.int64)
        self.tokens = np.ones(count)
        self.adjustment = -costs.row_ms * (self.fed - 1.0)
        self.best = 1 / (self.price[self.fed] + self.adjustment)
        self.drafting_ms = np.zeros(count)
        self._offer(np.arange(count), roots, np.ones(count))

    def draw(self, live: Integers) -> Integers:
        """Let each live lane take its likeliest guess. Returns those that want another."""
        path = self.survival[live].argmax(axis=1)
        survival = self.survival[live, path]
        some = survival > 0
        live, path, survival = live[some], path[some], survival[some]
        node, forks, policy = self.tip[live, path], self.forks[live, path], self.policy[live]
        self.survival[live, path] = 0
        drafted = self.rows[live] - self.fed[live] + self.nodes["rows"][node]
        fits = drafted <= self.choices.width[policy]
        fits &= self.leaves[live] + forks <= self.choices.branches[policy]
        refused, live, node, survival = live[~fits], live[fits], node[fits], survival[fits]
        if self.tip.shape[1] > 1:
            parent = self.nodes["parent"]
            self.leaves[live] += forks[fits]
            self.forks[live] |= parent[self.tip[live]] == parent[node][:, None]
        continuing = self._schedule(live, node, survival)
        self._offer(live[continuing], node[continuing], survival[continuing])
        return np.concatenate([live[continuing], refused])

    def _schedule(self, live: Integers, node: Integers, survival: Reals) -> Integers:
        """One turn of `scheduler.schedule`. Returns the places in `live` that go on."""
        rows, right = self.nodes["rows"][node], self.nodes["right"][node]
        weight = self.choices.rollback_weight[self.policy[live]]
        penalty, useful = (1 - survival) * rows * (weight - 1), survival * (rows - 1)
        self.rows[live] += rows
        self.forced[live] += rows - 1
        self.right[live] += right
        self.wrong[live] += rows * ~right
        self.tokens[live] += survival
        self.adjustment[live] += self.costs.row_ms * (penalty - useful)
        tokens, spent = self.tokens[live], self.price[self.rows[live]] + self.adjustment[live]
        pays = tokens > self.best[live] * spent
        won = live[pays]
        self.best[won] = tokens[pays] / spent[pays]
        self.kept_rows[won], self.kept_forced[won] = self.rows[won], self.forced[won]
        self.kept_right[won], self.kept_wrong[won] = self.right[won], self.wrong[won]
        discount = self.costs.row_ms * (1 - survival) * np.maximum(1 - weight, 0)
        cheapest = self.cheapest_row[self.rows[live]] - discount
        return np.flatnonzero(survival > self.best[live] * cheapest)

    def _offer(self, live: Integers, node: Integers, survival: Reals) -> None:
        policy = self.policy[live]
        root = self.nodes["depth"][node] == 0
        heads = (root | (survival >= self.costs.head_floor)).astype(np.intp)
        self.drafting_ms[live] += self.ask_ms[heads, policy, node]
        for children in self.nodes["children"].T[: self.tip.shape[1]]:
            child = children[node]
            chance = survival * self.chance[heads, policy, child]
            drawn = np.flatnonzero((chance > 0) & (chance >= self.costs.break_even))
            place = live[drawn], self.nodes["path"][child[drawn]]
            self.tip[place], self.survival[place] = child[drawn], chance[drawn]
            self.forks[place] = False


def _tree_for_head(packed: PackedTrace, choices: DecisionBatch) -> DecisionBatch:
    """Where the engine would ask the head, one branch of the traced tree stands in for it."""
    if TREE not in packed.guess_ms:
        return choices
    head, tree = GUESSERS.index(HEAD), GUESSERS.index(TREE)
    enabled, trust = choices.enabled.copy(), choices.trust.copy()
    chain = enabled[:, head] & ((choices.branches == 1) | ~enabled[:, tree])
    enabled[chain, tree], trust[chain, tree] = True, trust[chain, head]
    branches = np.where(chain, 1, choices.branches)
    return replace(choices, enabled=enabled, trust=trust, branches=branches)


def _chances(packed: PackedTrace, choices: DecisionBatch) -> Reals:
    """For each policy and node: its chance given its parent, or 0 if it would not be drafted."""
    nodes = packed.nodes
    trust = np.where(choices.enabled, choices.trust, -np.inf)
    best, second = (trust[:, nodes["drafters"][:, i]] + nodes["odds"][:, i] for i in (0, 1))
    chance: Reals = 0.5 + 0.5 * np.tanh(np.maximum(best, second) / 2)
    chance *= (chance >= choices.threshold[:, None]) & (nodes["depth"] <= choices.depth[:, None])
    return chance


def _ask_ms(packed: PackedTrace, choices: DecisionBatch) -> Reals:
    """For each policy and node: what it costs to ask for the token after it."""
    ms = choices.enabled * [packed.guess_ms.get(name, 0.0) for name in GUESSERS]
    deeper = packed.nodes["depth"] < choices.depth[:, None]
    total: Reals = (ms @ packed.nodes["asked"].T.astype(np.float64)) * deeper
    return total


def _along_passes(amounts: Reals, advance: Integers) -> Reals:
    """Sum each of `amounts[:, policy]` over the positions reached, by pointer doubling."""
    policies, positions = advance.shape
    ahead = np.minimum(np.pad(advance, ((0, 0), (0, 1))) + np.arange(positions + 1), positions)
    ahead = (ahead + (positions + 1) * np.arange(policies)[:, None]).ravel()
    sums = np.pad(amounts, ((0, 0), (0, 0), (0, 1))).reshape(len(amounts), -1)
    for _ in range(positions.bit_length()):
        sums, ahead = sums + sums.take(ahead, axis=1), ahead[ahead]
    return sums[:, :: positions + 1]
