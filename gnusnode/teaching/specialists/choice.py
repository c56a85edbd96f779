"""Which specialist answers a request."""

from dataclasses import replace

from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.job import Job, SpecialistId
from gnusnode.inference.chat.specialist import ChosenSpecialist
from gnusnode.teaching.specialists.card import family_key
from gnusnode.teaching.specialists.store import Specialist, SpecialistStore


class SpecialistChooser:
    """The one that a job names, else the one that was taught it, else none."""

    def __init__(self, store: SpecialistStore) -> None:
        self._store = store

    def assign(self, job: Job) -> Job:
        if isinstance(job.options.specialist, str):
            return job
        specialist = self._find(job)
        if specialist is None:
            return job
        return replace(job, options=replace(job.options, specialist=specialist.card.name))

    def choose(self, job: Job) -> ChosenSpecialist | None:
        specialist = self._find(job)
        if specialist is None:
            return None
        card = specialist.card
        return ChosenSpecialist(
            SpecialistId(card.name, card.version, specialist.hash),
            card.job.complete(job) if card.job else job,
            card.omitted,
            specialist.adapter,
            card.calibration.confidence if card.calibration else None,
        )

    def _find(self, job: Job) -> Specialist | None:
        wanted = job.options.specialist
        if wanted is False:
            return None
        if isinstance(wanted, str):
            return self._named(wanted, job.tenant)
        if not (held := self._store.of(job.tenant)):
            return None
        by_name = (each for each in held if each.card.name == job.model)
        family = family_key(job.messages, job.tools, job.schema) if job.prompt is None else None
        by_family = (each for each in held if family in each.card.families)
        return next(by_name, None) or next(by_family, None)

    def _named(self, wanted: str, tenant: str) -> Specialist:
        name, _, digest = wanted.partition("@")
        specialist = self._store.get(tenant, name)
        if not specialist.hash.startswith(digest):
            message = f"This node has another version of the specialist {name}."
            raise BadRequest(message, param="gnus.specialist", code="specialist_not_found")
        return specialist
