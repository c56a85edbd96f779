"""Asking one request's drafters for the next token, timing them, and combining their guesses."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from gnusnode.base import failures
from gnusnode.base.constants import DrafterName
from gnusnode.base.errors import BadRequest
from gnusnode.inference.drafters.drafter import NEURAL, DraftContext, Guess, Guesser
from gnusnode.inference.policy.calibration import Estimate, Estimator, sigmoid
from gnusnode.inference.policy.decisions import MAX_NEURAL_DEPTH, Decisions
from gnusnode.inference.policy.replay.single import HEAD, TREE

# A head costs many times a lookup, so it is not asked where a lookup is this sure.
SURE = 0.9
# The chain and the tree share a calibration, so that a trace of one foretells the other.
CALIBRATED_AS = {TREE: HEAD}

MEMORY = 2048  # calls, after which the older ones count half
MIN_LIVE = 32  # calls. The first few pay for loading


@dataclass(slots=True)
class ScoredGuess:
    """A drafter's guess, with its calibrated chance of acceptance."""

    drafter: DrafterName
    guess: Guess
    estimate: Estimate
    chance: float  # calibrated, with the policy's trust
    from_peers: bool = False  # the guess is, and no other drafter made it


class DrafterDropped(Exception):
    """A drafter failed, and is asked no more. It may have left the context's grammar anywhere."""


class DrafterEnsemble:
    """One request's drafters, asked together."""

    def __init__(
        self,
        guessers: dict[DrafterName, Guesser],
        estimator: Estimator,
        decisions: Decisions,
        vocab_size: int,
    ) -> None:
        self._guessers = sorted(guessers.items(), key=lambda item: item[0] in NEURAL)
        self._estimator = estimator
        self._vocab_size = vocab_size
        self._trust = decisions.trust
        self.neural = not NEURAL.isdisjoint(guessers)

    def ask(self, path: DraftContext, *, heads: bool) -> list[ScoredGuess]:
        """Each drafter's best guess that the grammar allows, and the tree's second; best first."""
        by_drafter: dict[DrafterName, list[Guess]] = {}
        for name, guesser in self._guessers:
            if name in NEURAL and not (heads and self._worth_asking(name, path, by_drafter)):
                continue
            try:
                guesses = [guess for guess in guesser(path) if self._fits(guess, path)]
            except Exception as error:
                if path.rule and isinstance(error, BadRequest):
                    raise  # the grammar's own limits
                failures.record(name, error)
                self._guessers.remove((name, guesser))
                raise DrafterDropped from None
            if guesses:
                by_drafter[name] = guesses
        proposals = [
            self._score(name, guess, by_drafter)
            for name, guesses in by_drafter.items()
            for guess in guesses[: 2 if name == "tiny_causal_tree" else 1]
        ]
        return sorted(proposals, key=lambda proposal: -proposal.chance)

    def _fits(self, guess: Guess, path: DraftContext) -> bool:
        """Whether the grammar allows it. What is no token at all would fail everyone's pass."""
        token = guess.token
        if not (isinstance(token, int) and 0 <= token < self._vocab_size):
            raise ValueError("a guess is no token of this model")
        if not 0 <= guess.chance <= 1:
            raise ValueError("a guess has no valid chance")
        return not path.rule or path.rule.allows(token)

    @staticmethod
    def _worth_asking(
        name: DrafterName, path: DraftContext, by_drafter: dict[DrafterName, list[Guess]]
    ) -> bool:
        if path.guesses >= MAX_NEURAL_DEPTH and name != "micro_diffusion":
            return False
        return all(guesses[0].chance < SURE for guesses in by_drafter.values())

    def _score(
        self, name: DrafterName, guess: Guess, by_drafter: dict[DrafterName, list[Guess]]
    ) -> ScoredGuess:
        """Start as if drafters erred independently. Calibration learns how far that is untrue."""
        chance, features, from_peers = guess.chance, [str(guess.evidence)], guess.from_peers
        for other, guesses in by_drafter.items():
            if other == name:
                continue
            theirs = guesses[0]
            if theirs.token == guess.token:
                chance = 1 - (1 - chance) * (1 - theirs.chance)
                relation, from_peers = "with", False
            else:
                chance *= (1 - theirs.chance) / (1.001 - chance * theirs.chance)
                relation = "near" if any(g.token == guess.token for g in guesses) else "against"
            features.append(
                f"{relation} {CALIBRATED_AS.get(other, other)} {int(theirs.chance * 4)}"
            )
        estimate = self._estimator.estimate(CALIBRATED_AS.get(name, name), chance, features)
        calibrated = sigmoid(estimate.odds + self._trust.get(name, 0.0))
        return ScoredGuess(name, guess, estimate, calibrated, from_peers)


@dataclass(slots=True)
class _Total:
    seconds: float = 0.0
    calls: float = 0.0

    @property
    def mean_ms(self) -> float:
        return 1000 * self.seconds / max(self.calls, 1)


class DrafterTimer:
    """The mean CPU time of a call to each drafter. Only the model's thread may use it.

    Between two model passes the caches are cold, and a guess takes several times what it takes in
    a trace's tight loop. So replay charges what live drafting took, where there has been any.
    """

    def __init__(self) -> None:
        self._totals: dict[DrafterName, _Total] = {}

    def timed(self, name: DrafterName, guesser: Guesser) -> Guesser:
        total = self._totals.setdefault(name, _Total())
        lookup = name not in NEURAL

        def guess(path: DraftContext) -> Sequence[Guess]:
            began = time.thread_time()
            guesses = guesser(path)
            total.seconds += time.thread_time() - began
            # Replay charges a lookup everywhere, and a head only where it had a guess.
            total.calls += lookup or bool(guesses)
            if total.calls >= MEMORY:
                total.seconds, total.calls = total.seconds / 2, total.calls / 2
            return guesses

        return guess

    def guess_ms(self, live: "DrafterTimer") -> dict[DrafterName, float]:
        """For each drafter that was timed here: the mean of `live`, or failing that this one's."""
        return {name: (live._known(name) or total).mean_ms for name, total in self._totals.items()}

    def _known(self, name: DrafterName) -> _Total | None:
        """A trace asks the tree where the engine may have asked the head, at the same cost."""
        names = (name, HEAD) if name == TREE else (name,)
        totals = (self._totals.get(one, _Total()) for one in names)
        return next((total for total in totals if total.calls >= MIN_LIVE), None)
