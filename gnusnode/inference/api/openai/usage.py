"""What a response says about its answers: `usage`, llama-server's `timings`, and our `gnus`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from gnusnode.base.constants import Json
from gnusnode.inference.api.family_stats import AnswerSum
from gnusnode.inference.chat.job import Answer, Job


def usage(jobs: Sequence[Job], answers: Sequence[Answer]) -> Json:
    # A prompt counts once, however many choices it has.
    firsts = [a for job, a in zip(jobs, answers, strict=True) if job.sampling.choice == 0]
    prompt = sum(answer.prompt_tokens for answer in firsts)
    completion = sum(len(answer.tokens) for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(answer.cached_tokens for answer in firsts)},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(answer.prediction[0] for answer in answers),
            "rejected_prediction_tokens": sum(answer.prediction[1] for answer in answers),
        },
    }


def of(answers: Sequence[Answer]) -> Json:
    drafts = sum((AnswerSum.of(one, one.account) for one in answers), AnswerSum()).describe_drafts()
    return {"timings": _timings(answers, drafts), "gnus": drafts | _gnus(answers)}


def _timings(answers: Sequence[Answer], drafts: Json) -> Json:
    """Choices run side by side, so their tokens add up and their times do not."""
    cached = sum(answer.cached_tokens for answer in answers)
    read = sum(answer.prompt_tokens for answer in answers) - cached
    written = sum(len(answer.tokens) for answer in answers)
    return {
        "cache_n": cached,
        **_rates("prompt", read, max(answer.timings.prompt_ms for answer in answers)),
        **_rates("predicted", written, max(answer.timings.decode_ms for answer in answers)),
        "draft_n": drafts["drafted"],
        "draft_n_accepted": drafts["accepted"],
    }


def _gnus(answers: Sequence[Answer]) -> Json:
    """Counts cover all choices. Verdicts and confidence are those of the worst choice."""
    first = answers[0]
    verdicts = sorted(
        (item for answer in answers for item in answer.verdicts.items()), key=lambda i: not i[1].ok
    )
    repairs = sum(answer.repairs for answer in answers)
    report: Json = {
        "queue_ms": _ms(first.timings.queue_ms),
        "role": first.role,
        "family": first.family,
        "verdicts": {name: asdict(verdict) | {"ms": _ms(verdict.ms)} for name, verdict in verdicts},
        "repairs": repairs,
        "repaired": repairs > 0 and all(verdict.ok for _, verdict in verdicts),
        "node": first.node,
        "policy_hash": first.policy_hash,
    }
    if first.specialist:
        report["specialist"] = {"name": first.specialist.name, "version": first.specialist.version}
    if withheld := [call for answer in answers for call in answer.withheld]:
        report["withheld"] = [{"name": c.name, "arguments": c.arguments} for c in withheld]
    if confidences := [answer.confidence for answer in answers if answer.confidence is not None]:
        report["confidence"] = min(confidences)
    for other in first.alternatives:
        entry = {"value": json.loads(other.value), "confidence": other.confidence}
        report.setdefault("alternatives", {}).setdefault(other.field, []).append(entry)
    shadow = sum((AnswerSum.of(answer, answer.shadow) for answer in answers), AnswerSum())
    if shadow.answers:
        report["shadow"] = shadow.describe_drafts("predicted_ms") | {
            "verifier_ms": _ms(shadow.verifier_ms)
        }
    return report


def _rates(stage: str, tokens: int, ms: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": _ms(ms),
        f"{stage}_per_token_ms": _ms(ms / tokens) if tokens else 0.0,
        f"{stage}_per_second": round(1000 * tokens / ms, 3) if ms else 0.0,
    }


def _ms(ms: float) -> float:
    return round(ms, 3)
