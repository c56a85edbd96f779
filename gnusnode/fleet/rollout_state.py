"""How far a device is with the manifest, as it reports it to the fleet."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.swarm.protocol.wire import Count, Name

MAX_CAUSE = 400
MAX_OVERRIDDEN = 16

Cause = Annotated[str, Meta(max_length=MAX_CAUSE, pattern=r"\A[ -~]*\Z")]


@dataclass(frozen=True)
class RolloutState:
    """One device's place in a rollout."""

    number: Count = 0  # of the manifest in effect
    latest: Count = 0  # of the newest manifest that it knows
    state: Name = "none"  # none, current, fetching, trying or refused
    cause: Cause = ""  # of a refusal
    fetched: Count = 0  # bytes
    total: Count = 0
    # What the manifest sets, and the device's own configuration beats.
    overridden: Annotated[tuple[Name, ...], Meta(max_length=MAX_OVERRIDDEN)] = ()
    left_out: bool = False  # the latest change is staged, and not for this device
    lost: Cause = ""  # a change that was made at the same time as the one in force
    reload_refused: Cause = ""  # why the device's own configuration was refused, if it last was

    @property
    def summary(self) -> str:
        if self.state == "none":
            return "-"
        if self.state == "current":
            return f"{self.number}, not in its stage" if self.left_out else str(self.number)
        share = f" ({self.fetched / self.total:.0%})" if self.total else ""
        return f"{self.number or '-'}, {self.state} {self.latest}{share}"


def as_cause(text: str) -> str:
    """The nearest `Cause` to an error's message."""
    return "".join(letter if " " <= letter <= "~" else "?" for letter in text)[:MAX_CAUSE]
