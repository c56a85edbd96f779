"""One request inside the engine: its answer so far, its drafting and its accounts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gnusnode.base import failures
from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.decoding.output import OutputState
from gnusnode.inference.engine.decoding.sampler import SampledToken
from gnusnode.inference.engine.guide import state_of
from gnusnode.inference.engine.kv_cache import CacheKey, Slot
from gnusnode.inference.engine.request import GenerationRequest, GenerationResult, Timings, Update
from gnusnode.inference.engine.speculation.draft_tree import DraftBuilder, DraftNode, DraftPosition
from gnusnode.inference.engine.speculation.speculator import Speculator
from gnusnode.inference.model.forward import Floats, PassOutput
from gnusnode.inference.model.loading import Model
from gnusnode.inference.policy.costs import AnswerShape, CostCurve
from gnusnode.inference.policy.decisions import MAX_BRANCHES
from gnusnode.inference.policy.outcome import DrafterStats, SpeculationStats, tallies


class Sequence:
    def __init__(
        self,
        request: GenerationRequest,
        rule: GrammarState | None,
        limit: int,
        model: Model,
        speculator: Speculator,
        deliver: Callable[[Update], None],
    ) -> None:
        self.request = request
        self.rule = rule  # stays at the grammar's start
        self.deliver = deliver
        self.dropped = False  # set from any thread once nobody wants the answer
        self.cache_key = CacheKey(request.topic.tenant, request.adapter)
        self.slot: Slot | None = None
        self.output = OutputState(request, rule.copy() if rule else None, model, limit)
        self.decisions = speculator.decide(request)
        self.hidden: dict[int, Floats] = {}
        self.keeps_hidden = request.keep_hidden
        # From here on the guide needs the prompt's states. None once it has read them.
        self.first_state = request.guide.first_state if request.guide else None
        self.clock = RequestTimer()
        self._model = model
        self._speculator = speculator
        self._policy_hash = speculator.policy_service.hash
        self._speculates = request.speculation == "on"
        self._runs_ahead = self._speculates and request.allows("schema_rule")
        self.stats = SequenceStats(speculator.costs)
        self._cached_tokens = 0
        self._started = False
        self._drafting: DraftBuilder | None = None

    def start(self, slot: Slot) -> None:
        """Take a slot: a first one, or another after the last was taken away."""
        self.slot = slot
        if self._started:
            return
        self._started = True
        self.clock.begin()
        self._cached_tokens = len(slot.tokens)
        request, output = self.request, self.output
        learn = request.learn and self._speculates
        with self.guard_drafting():
            self._drafting = self._speculator.open(
                request, self.decisions, self.rule, output.limit, learn=learn
            )
            self.keeps_hidden |= request.speculation != "off" and self._drafting.ensemble.neural
        if request.resume:
            output.resume(request.resume)
            self.deliver(output.release())
        if self._runs_ahead:
            output.commit_forced()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """One request's fault, or a bug that it meets, ends that request alone."""
        try:
            yield
        except Exception as error:
            self.dropped = True
            self.deliver(error)

    @contextmanager
    def guard_drafting(self) -> Iterator[None]:
        """After a bug in drafting, the rest of the answer is decoded plainly."""
        try:
            yield
        except Exception as error:
            self._drafting = None
            failures.record("drafting", error)

    @property
    def tokens(self) -> list[int]:
        return [*self.request.prompt, *self.output.ids]

    @property
    def unfed(self) -> int:
        """Tokens that are final but not yet in the cache: the prompt's, the latest, forced ones."""
        fed = len(self.slot.tokens) if self.slot else 0
        return len(self.request.prompt) + len(self.output.ids) - fed

    def unread(self, rows: int) -> range:
        """The positions whose states the guide needs, among the next so many to be fed."""
        if self.first_state is None or self.slot is None:
            return range(0)
        fed = len(self.slot.tokens)
        return range(max(fed, self.first_state), min(fed + rows, len(self.request.prompt)))

    @property
    def shape(self) -> AnswerShape:
        output = self.output
        choices = max(len(output.ids) - len(output.forced), 1)
        context = len(self.request.prompt) + len(output.ids) // 2
        return AnswerShape(context, self.rule is not None, self.stats.narrow / choices)

    def draft(self, root: DraftPosition) -> Iterator[DraftNode]:
        if not self._drafting:
            return iter(())
        chosen = next(reversed(self.hidden), -1)
        self._drafting.follow(self.output.ids, self.hidden.get(chosen), chosen)
        if not self._speculates:
            return iter(())
        runtime, floor = self._model.runtime, self._speculator.costs.break_even
        if not runtime.can_rewind:  # A right guess is fed twice if a later one is wrong.
            return self._drafting.grow(root, 2 * floor, branches=1)
        # A branch takes cells that the sequence does not own, which a full context lacks.
        roomy = len(self.tokens) + self.decisions.width < runtime.context
        branches = min(self.decisions.branches, MAX_BRANCHES) if roomy else 1
        return self._drafting.grow(root, floor, branches)

    def mask(self, position: DraftPosition) -> bytes | None:
        """The tokens whose logits are needed at a position of the latest draft; None for all.

        Sampling, log-probabilities and scores are all over what the grammar allows. Call it after
        `draft`, which moves the drafting grammar to the end of the answer.
        """
        if self.rule and self._model.runtime.takes_masks and self._drafting:
            with self.guard_drafting():
                return self._drafting.mask(position)
        return None

    def searches(self, mask: bytes | None) -> bool:
        """Whether the choice after a row with this mask can do without most of its logits."""
        return self.output.searches and (mask is not None or self.rule is None)

    def calibrate(self, position: DraftPosition, token: int) -> None:
        if position.proposals and self._drafting:
            with self.guard_drafting():
                position.learn(token)

    def choose(self, scores: PassOutput, line: int | None) -> SampledToken:
        """The next token, from a line of the scores; a forced token needs none."""
        guide = self.request.guide
        if guide and self.slot and self.first_state is not None:
            positions = range(self.first_state, len(self.request.prompt))
            guide.read({position: self.slot.states[position] for position in positions})
            self.first_state = None
        if line is None:
            return self.output.choose(None)
        if self.keeps_hidden and scores.hidden is not None:
            self.hidden[len(self.output.ids)] = scores.hidden[line].copy()
        return self.output.choose(scores.logits_at(line), state_of(scores, line) if guide else None)

    def commit(self, choice: SampledToken, drafter: DrafterName | None) -> tuple[int, ...]:
        """Make a token final, with those that it forces if the rule drafter may run ahead."""
        before = len(self.output.ids)
        self.output.commit(choice, drafter)
        if self._runs_ahead:
            self.output.commit_forced()
        return tuple(self.output.ids[before:])

    def complete(self, timings: Timings, shadow: SpeculationStats | None) -> GenerationResult:
        output = self.output
        assert output.reason is not None
        return GenerationResult(
            text=output.text,
            tokens=tuple(output.tokens),
            reason=output.reason,
            cached_tokens=self._cached_tokens,
            prediction=self.stats.prediction,
            timings=timings,
            account=self.stats.close(output, self.shape),
            shadow=shadow,
            policy_hash=self._policy_hash,
            hidden=self.hidden if self.request.keep_hidden else {},
            logprob=output.logprob,
        )


class RequestTimer:
    def __init__(self) -> None:
        self._arrived = self._began = time.perf_counter()
        self._prompted: float | None = None

    def begin(self) -> None:
        self._began = time.perf_counter()

    def produced(self, draft_s: float) -> None:
        """A draft can ride on the prompt's pass, but the time that it took is decoding time."""
        self._prompted = self._prompted or time.perf_counter() - draft_s

    def stop(self) -> Timings:
        now = time.perf_counter()
        prompted = self._prompted or now
        spans = self._began - self._arrived, prompted - self._began, now - prompted
        return Timings(*(1000 * span for span in spans))


class SequenceStats:
    """What one request's passes cost, and what its drafts gained."""

    def __init__(self, costs: CostCurve) -> None:
        self.passes = 0
        self.shared = 0
        self.narrow = 0  # choices among few tokens
        self._costs = costs
        self._sizes = Counter[tuple[int, int]]()  # of the passes: their rows, and scored rows
        self._proposed = Counter[DrafterName]()
        self._scheduled = Counter[DrafterName]()
        self._by_position = Counter[tuple[int, bool]]()
        self._predicted = Counter[bool]()
        self._from_peers = Counter[bool]()

    @property
    def prediction(self) -> tuple[int, int]:
        return self._predicted[True], self._predicted[False]

    def enter(
        self, rows: int, scored: bool, drawn: list[DraftNode], accepted: list[DraftNode]
    ) -> None:
        """Record a pass that produced tokens. Of the prompt, `rows` counts only the last token."""
        self._sizes[rows, scored + sum(node.scheduled for node in drawn)] += 1
        self.passes += 1
        depths: dict[object, int] = {}
        for node in drawn:
            depths[node] = depths.get(node.parent, -1) + 1
            self._proposed[node.proposal.drafter] += 1
            if node.scheduled:
                self._scheduled[node.proposal.drafter] += 1
                self._by_position[depths[node], node in accepted] += 1
                self._predicted[node in accepted] += bool(node.proposal.guess.predicted)
                self._from_peers[node in accepted] += bool(node.proposal.from_peers)

    def close(self, output: OutputState, shape: AnswerShape) -> SpeculationStats:
        costs, seen = self._costs, self._by_position
        accepted = Counter[DrafterName](token.drafter for token in output.tokens if token.drafter)
        forced: Counter[DrafterName] = Counter({"schema_rule": accepted["schema_rule"]})
        by_drafter = tallies(self._proposed + forced, self._scheduled + forced, accepted, costs)
        positions = range(max((depth + 1 for depth, _ in seen), default=0))
        one_row = [costs.price(1, scored, shape) for scored in (0, 1)]
        plain = [one_row[at not in output.forced] for at in range(len(output.ids))]
        priced_ms = sum(count * costs.price(*size, shape) for size, count in self._sizes.items())
        from_peers = self._from_peers.total()
        return SpeculationStats(
            tokens=len(output.tokens),
            passes=self.passes,
            by_drafter=by_drafter,
            by_position=tuple((seen[i, True] + seen[i, False], seen[i, True]) for i in positions),
            shared=self.shared,
            # Plain decoding's first pass is the prompt's cost.
            priced_ms=max(priced_ms - sum(plain[:1]), 0.0),
            plain_ms=sum(plain[1:], 0.0),
            from_peers=DrafterStats.priced(from_peers, from_peers, self._from_peers[True], costs),
        )
