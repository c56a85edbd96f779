"""What it costs to ask each drafter.

Between two model passes the caches are cold, and a guess takes several times what it takes in a
trace's tight loop. So replay charges what live drafting took, where there has been any.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from gnusnode.constants import DrafterName
from gnusnode.drafters.drafter import NEURAL, DraftContext, Guess, Guesser
from gnusnode.policy.replay.single import HEAD, TREE

MEMORY = 2048  # calls, after which the older ones count half
MIN_LIVE = 32  # calls. The first few pay for loading


@dataclass(slots=True)
class _Total:
    seconds: float = 0.0
    calls: float = 0.0

    @property
    def mean_ms(self) -> float:
        return 1000 * self.seconds / max(self.calls, 1)


class DrafterTimer:
    """The mean CPU time of a call to each drafter. Only the model's thread may use it."""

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
