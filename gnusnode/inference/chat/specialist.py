"""Which specialist answers a job, and how sure it is of the answer."""

from dataclasses import replace

from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.job import Answer, Job, SpecialistId
from gnusnode.teaching.specialists.card import family_key
from gnusnode.teaching.specialists.store import Specialist, SpecialistStore


def choose(job: Job, store: SpecialistStore | None) -> Specialist | None:
    """The one that the job names, else the one that was taught its family, else none."""
    wanted = job.options.specialist
    if store is None or wanted is False:
        return None
    if isinstance(wanted, str):
        return _named(wanted, job.tenant, store)
    if not (held := store.of(job.tenant)):
        return None
    by_name = (each for each in held if each.card.name == job.model)
    family = family_key(job.messages, job.tools, job.schema) if job.prompt is None else None
    by_family = (each for each in held if family in each.card.families)
    return next(by_name, None) or next(by_family, None)


def attribute(answer: Answer, specialist: Specialist | None) -> Answer:
    """The answer with its specialist's name, and its confidence if that was calibrated."""
    if specialist is None:
        return answer
    card, confidence = specialist.card, None
    if card.calibration and answer.logprob is not None:
        whole = answer.finish_reason != "length"
        confidence = card.calibration.confidence(answer.logprob) if whole else 0.0
    name = SpecialistId(card.name, card.version, specialist.hash)
    return replace(answer, specialist=name, confidence=confidence)


def _named(wanted: str, tenant: str, store: SpecialistStore) -> Specialist:
    name, _, digest = wanted.partition("@")
    specialist = store.get(tenant, name)
    if not specialist.hash.startswith(digest):
        message = f"This node has another version of the specialist {name}."
        raise BadRequest(message, param="gnus.specialist", code="specialist_not_found")
    return specialist
