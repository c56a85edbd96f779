"""Which specialist answers a request: the one that it names, else the one that was taught its job.

If that one cannot be served, the request gets an error and never the bare model.
"""

import re
from dataclasses import replace
from functools import partial

from gnusnode.base.errors import BadRequest, Unavailable
from gnusnode.inference.chat.job import Job, SpecialistId
from gnusnode.inference.chat.specialist import ChosenSpecialist
from gnusnode.inference.model.messages import Message
from gnusnode.inference.output_head.guide import HeadGuide
from gnusnode.teaching.specialists.card import Card
from gnusnode.teaching.specialists.matching import JobMatcher
from gnusnode.teaching.specialists.store import Match, Specialist, SpecialistStore

_TEMPLATE_MARK = re.compile(r"<\|\w{1,32}\|>|<start_of_turn>|\[INST\]")


class SpecialistChooser:
    """Chooses among a store's specialists, and counts how clients' requests reach them."""

    def __init__(self, store: SpecialistStore) -> None:
        self._store = store

    def assign(self, job: Job) -> Job:
        found = self._find(job)
        if found is None:
            self._count_missed(job)
            return job
        specialist, match = found
        self._store.matches[job.tenant, specialist.card.name][match] += 1
        name = job.options.specialist if isinstance(job.options.specialist, str) else None
        options = replace(job.options, specialist=name or specialist.card.name)
        return replace(self._completed(job, specialist.card), options=options)

    def choose(self, job: Job) -> ChosenSpecialist | None:
        found = self._find(job)
        if found is None:
            return None
        specialist, _ = found
        card = specialist.card
        matcher = JobMatcher(self._completed(job, card), self._store.is_word)
        job, tools, omitted = matcher.as_taught(card)
        head = specialist.output_head
        # Only the model can judge a choice that the request added, and it needs the instructions.
        if head and head.ignores_model and omitted and card.job and job.schema == card.job.schema:
            omitted = replace(omitted, instructions=omitted.instructions or card.job.instructions)
        return ChosenSpecialist(
            SpecialistId(card.name, card.version, specialist.hash),
            job,
            tools,
            omitted,
            specialist.adapter,
            card.calibration.confidence if card.calibration else None,
            partial(HeadGuide, head) if head else None,
        )

    def _find(self, job: Job) -> tuple[Specialist, Match] | None:
        wanted, tenant = job.options.specialist, job.tenant
        if wanted is False:
            return None
        if isinstance(wanted, str):
            name, _, digest = wanted.partition("@")
            specialist = self._served(tenant, self._known_as(tenant, name) or name)
            if not specialist.hash.startswith(digest):
                message = f"This node has another version of the specialist {name}."
                raise BadRequest(message, param="gnus.specialist", code="specialist_not_found")
            return specialist, "named"
        if known := self._known_as(tenant, job.model or ""):
            return self._served(tenant, known), "named"
        cards = self._store.cards(tenant)
        if not cards or job.prompt is not None:
            return None
        matcher = JobMatcher(job, self._store.is_word)
        if card := matcher.exact(cards):
            return self._served(tenant, card.name), "exact"
        if card := matcher.near(cards):
            return self._served(tenant, card.name), "near"
        return None

    def _known_as(self, tenant: str, given: str) -> str | None:
        """Clients change a name's case, and Ollama's list adds a tag."""
        names, name = self._store.names(tenant), given.removesuffix(":latest")
        if name in names:
            return name
        return next((each for each in sorted(names) if each.lower() == name.lower()), None)

    def _served(self, tenant: str, name: str) -> Specialist:
        store = self._store
        if (tenant, name) in store.held or name not in store.names(tenant):
            return store.get(tenant, name)
        if store.path(tenant, name) in store.refused:
            why = "its file is refused. `gnusnode specialist list` says why"
        else:
            why = "the fleet's manifest names it, and it is not installed yet"
        message = f"This request is for the specialist {name}, which cannot answer: {why}."
        raise Unavailable(message, code="specialist_unavailable")

    def _count_missed(self, job: Job) -> None:
        if job.options.specialist is False:
            return
        matcher = JobMatcher(job)
        for each in self._store.of(job.tenant):
            if matcher.resembles(each.card):
                self._store.matches[job.tenant, each.card.name]["missed"] += 1

    def _completed(self, job: Job, card: Card) -> Job:
        """A request that names its specialist may leave the job to it."""
        if card.job is None:
            return job
        if isinstance(job.prompt, str) and not _TEMPLATE_MARK.search(job.prompt):
            job = replace(job, prompt=None, messages=(Message("user", job.prompt),))
        matcher = JobMatcher(job, self._store.is_word)
        has_a_job = matcher.exact([card]) or matcher.near([card])  # which may be a second one
        return job if has_a_job else card.job.complete(job)
