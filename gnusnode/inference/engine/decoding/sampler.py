"""Choosing a token from logits.

The randomness is a function of seed, choice and position, never of how many draws came before.
So a position gets the same token whether it was reached by a draft or by plain decoding.

A truncated draw adds Gumbel noise to each kept logit and takes the largest sum, which is an exact
sample. A token's noise is known before the pass, so a drafter can tell which guesses it favours.
"""

import hashlib
import math
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.forward import MAX_RANKED, Floats, LogitSearch, Tokens

BLOCK = 256
# Tokens this far below the chosen one add under 0.0003 to its log-probability, be they 100,000.
NEGLIGIBLE = 20
_ROUNDING = 1e-3  # far more than rounding can move the logarithm of a weight


class SampledToken(NamedTuple):
    """A token, with log-probabilities if the request wants them."""

    token: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


class _Draw(NamedTuple):
    place: int
    sure: bool = True  # false if tokens that were not seen could change it


class Sampler:
    """One request's sampling, with its penalties and biases."""

    def __init__(
        self, sampling: SamplingParams, top_logprobs: int | None, prompt: tuple[int, ...] = ()
    ) -> None:
        self._sampling = sampling
        self._top_logprobs = top_logprobs
        self._prompt = prompt
        self._repeats = sampling.repeat_penalty != 1 and sampling.repeat_last_n != 0
        self._penalised = bool(sampling.frequency_penalty or sampling.presence_penalty)
        self._temperature = max(sampling.temperature, 1e-6)

    @cached_property
    def searches(self) -> bool:
        """Whether a `LogitSearch` will do: only the best few matter, and nothing lifts another."""
        sampling = self._sampling
        cut_short = sampling.min_p > 0 or sampling.top_p < 1  # To find all `top_k` does not pay.
        few = sampling.temperature == 0 or (0 < sampling.top_k <= MAX_RANKED and cut_short)
        lifts = (
            any(bias > 0 for _, bias in sampling.logit_bias)
            or min(sampling.frequency_penalty, sampling.presence_penalty) < 0
            or sampling.repeat_penalty < 1
        )
        return few and not lifts and self._top_logprobs is None

    def forced(self, token: int) -> SampledToken:
        """A forced token has probability 1."""
        if self._top_logprobs is None:
            return SampledToken(token)
        return SampledToken(token, 0.0, ((token, 0.0),)[: self._top_logprobs])

    def choose(self, logits: Floats, answer: list[int], rule: GrammarState | None) -> SampledToken:
        """The token that follows `answer`."""
        if self._sampling.logit_bias or self._repeats or self._penalised:
            logits = self._adjust(logits.copy(), answer)
        greedy = self._sampling.temperature == 0
        if greedy and self._top_logprobs is None:
            best = int(logits.argmax())
            if rule is None or rule.allows(best):  # Far cheaper than the whole mask.
                return SampledToken(best)
        tokens = np.arange(len(logits)) if rule is None else rule.allowed(len(logits))
        if rule is not None:
            logits = logits[tokens]
        index = int(logits.argmax()) if greedy else self._draw(logits, tokens, len(answer)).place
        if self._top_logprobs is None:
            return SampledToken(int(tokens[index]))
        shifted = logits - logits.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        top = [(int(tokens[i]), float(logprobs[i])) for i in largest(logprobs, self._top_logprobs)]
        return SampledToken(int(tokens[index]), float(logprobs[index]), tuple(top))

    def search(self, search: LogitSearch, answer: list[int]) -> SampledToken:
        """What `choose` would give, if `searches`. The search's own mask stands for the grammar."""
        sampling = self._sampling
        if sampling.temperature == 0:
            tokens, logits = self._candidates(search, 1, 0.0, answer)
            return SampledToken(int(tokens[logits.argmax()]))
        # The lightest of the `top_k` cost the most to find, and seldom change the draw.
        light = max(sampling.min_p, (1 - sampling.top_p) / sampling.top_k / 2)
        for unseen in light, 0.0:
            margin = self._temperature * (_ROUNDING - math.log(unseen)) if unseen else math.inf
            tokens, logits = self._candidates(search, sampling.top_k, margin, answer)
            draw = self._draw(logits, tokens, len(answer), unseen)
            if draw.sure:
                break
        return SampledToken(int(tokens[draw.place]))

    def _candidates(
        self, search: LogitSearch, count: int, margin: float, answer: list[int]
    ) -> tuple[Tokens, Floats]:
        """Tokens and their adjusted logits, among which are the best by that measure."""
        lowered = {token for token, _ in self._sampling.logit_bias}
        lowered.update(self._recent(answer).tolist() if self._repeats else ())
        lowered.update(answer if self._penalised else ())
        tokens, logits = search(count, margin, lowered)
        if lowered.isdisjoint(tokens.tolist()):
            return tokens, logits
        spread = np.zeros(max(tokens[-1], *lowered) + 1, np.float32)
        spread[tokens] = logits
        return tokens, self._adjust(spread, answer)[tokens]

    def _adjust(self, logits: Floats, answer: list[int]) -> Floats:
        """Changes `logits` in place."""
        sampling = self._sampling
        for token, bias in sampling.logit_bias:
            logits[token] += bias
        if self._repeats:
            recent, penalty = self._recent(answer), np.float32(sampling.repeat_penalty)
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._penalised and answer:
            counts = Counter(answer)
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= times * sampling.frequency_penalty + sampling.presence_penalty
        return logits

    def _recent(self, answer: list[int]) -> NDArray[np.intp]:
        last = self._sampling.repeat_last_n
        window = slice(-last if last > 0 else 0, None)
        return np.array([*self._prompt[window], *answer[window]][window], np.intp)

    def _draw(self, logits: Floats, tokens: Tokens, position: int, unseen: float = 0.0) -> _Draw:
        """Tokens of less weight than `unseen` may be missing."""
        sampling = self._sampling
        if not sampling.truncated:
            point = (_key(sampling, position) >> 11) / (1 << 53)
            return _Draw(_invert(self._weights(logits), point))
        kept, weights, total = self._shortlist(logits)
        likely = weights >= sampling.min_p
        kept, weights = kept[likely], weights[likely]
        if len(kept) == 1 and unseen <= sampling.min_p:
            return _Draw(int(kept[0]))
        # Missing tokens would add to the total, and `top_p` would then keep more.
        totals = np.array([total, total + unseen * sampling.top_k])
        fewest, most = np.searchsorted(weights.cumsum(), sampling.top_p * totals) + 1
        noise = gumbel(sampling, position, tokens[kept[:most]])
        winner = (weights[:most] * np.exp(noise)).argmax()
        seen = unseen <= sampling.min_p or most <= np.count_nonzero(weights >= unseen)
        return _Draw(int(kept[winner]), bool(seen and winner < fewest))

    def _shortlist(self, logits: Floats) -> tuple[NDArray[np.intp], NDArray[Any], float]:
        """What `top_k` keeps, best first; their weights; and the total that `top_p` divides."""
        sampling = self._sampling
        if sampling.top_k:
            kept = largest(logits, sampling.top_k)
            weights = self._weights(logits[kept].astype(np.float64))
            return kept, weights, weights.cumsum()[-1]  # in order, so no further token can lower it
        weights = self._weights(logits)
        # Tokens this unlikely cannot fill the tail that top_p cuts, so they need no sorting.
        light = max((1 - sampling.top_p) / len(weights), sampling.min_p)
        kept = np.flatnonzero(weights >= light)
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        return kept, weights[kept], weights.sum()

    def _weights(self, logits: NDArray[Any]) -> NDArray[Any]:
        """The best has weight 1."""
        return np.asarray(np.exp((logits - logits.max()) / self._temperature))


def logprob_of(token: int, logits: Floats, rule: GrammarState | None) -> float:
    """At temperature 1, among the tokens that the grammar allows."""
    rivals = logits if rule is None else logits[rule.allowed(len(logits))]
    rivals = rivals[rivals > logits[token] - NEGLIGIBLE]
    best = rivals.max()
    return float(logits[token] - best - np.log(np.exp(rivals - best).sum()))


def gumbel(sampling: SamplingParams, position: int, tokens: ArrayLike) -> NDArray[np.float64]:
    """Each token's noise at a position of the answer. SplitMix64 gives a token its own bits."""
    bits = np.array(tokens, np.uint64) * 0x9E3779B97F4A7C15 + _key(sampling, position)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    uniform = ((bits >> 12) + 0.5) / (1 << 52)
    return -np.log(-np.log(uniform))


def _key(sampling: SamplingParams, position: int) -> int:
    place = f"{sampling.seed} {sampling.choice} {position}"
    return int.from_bytes(hashlib.blake2b(place.encode(), digest_size=8).digest())


def largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest, largest first; among equals, the lowest."""
    last = min(max(count, 1), len(values))
    contenders = np.flatnonzero(values >= np.partition(values, -last)[-last])
    return contenders[np.argsort(-values[contenders], kind="stable")][:count]


def _invert(weights: Floats, point: float) -> int:
    """The index at `point` of the cumulative weight. Finding its block first is much quicker."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    block, point = _locate(blocks, point)
    return block * BLOCK + _locate(weights[block * BLOCK : (block + 1) * BLOCK], point)[0]


def _locate(weights: Floats, point: float) -> tuple[int, float]:
    """The index at `point`, and how far into that index's share the point lies."""
    ends = weights.cumsum(dtype=np.float64)
    target = min(point, 1 - 1e-12) * ends[-1]
    index = int(np.searchsorted(ends, target, side="right"))
    return index, max(1 - (ends[index] - target) / float(weights[index]), 0.0)
