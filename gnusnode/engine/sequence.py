"""One request inside the engine: its answer so far, its drafting and its accounts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gnusnode import failures
from gnusnode.constants import DrafterName
from gnusnode.drafters.schema_rule import GrammarState
from gnusnode.engine.decoding.output import OutputState
from gnusnode.engine.decoding.sampler import SampledToken
from gnusnode.engine.kv_cache import CacheKey, Slot
from gnusnode.engine.request import GenerationRequest, GenerationResult, TextChunk, Timings
from gnusnode.engine.speculation.draft_tree import DraftBuilder, DraftNode, DraftPosition
from gnusnode.engine.speculation.speculator import Speculator
from gnusnode.engine.stats import RequestTimer, SequenceStats
from gnusnode.model.forward import Floats, PassOutput
from gnusnode.model.loading import Model
from gnusnode.policy.costs import AnswerShape
from gnusnode.policy.decisions import MAX_BRANCHES
from gnusnode.policy.outcome import SpeculationStats

Update = TextChunk | GenerationResult | Exception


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

    def calibrate(self, position: DraftPosition, token: int) -> None:
        if position.proposals and self._drafting:
            with self.guard_drafting():
                position.learn(token)

    def choose(self, scores: PassOutput, line: int | None) -> SampledToken:
        """The next token, from a line of the scores; a forced token needs none."""
        if line is None:
            return self.output.choose(None)
        if self.keeps_hidden and scores.hidden is not None:
            self.hidden[len(self.output.ids)] = scores.hidden[line].copy()
        return self.output.choose(scores.logits[line])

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
            account=self.stats.with_clock(self.stats.close(output, self.shape), timings),
            shadow=shadow,
            policy_hash=self._policy_hash,
            hidden=self.hidden if self.request.keep_hidden else {},
            logprob=output.logprob,
        )
