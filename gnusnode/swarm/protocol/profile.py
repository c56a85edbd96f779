"""What a node says about itself (§24.12). It holds no text and names no tenant."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from gnusnode.swarm.protocol.wire import Count, Name

# Open lists, so that a release with one more drafter or role is still understood.
Names = Annotated[tuple[Name, ...], Meta(max_length=16)]

MAX_NAME_LENGTH, MAX_LABELS, MAX_LABEL_BYTES = 64, 16, 512
Label = Annotated[str, Meta(max_length=MAX_NAME_LENGTH, pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]


@dataclass(frozen=True)
class DeviceInfo:
    """How the operator knows a node. A swarm with no key is told only the release."""

    release: Name = ""
    name: Label = ""
    labels: Annotated[tuple[Label, ...], Meta(max_length=MAX_LABELS)] = ()


@dataclass(frozen=True)
class Profile:
    """A node's model, capabilities and load. The defaults describe a node with no model."""

    supports_micro_speculation: bool = False
    active_model_budget_mb: Count = 0
    hot_vtg_budget_mb: Count = 0
    drafter_backends: Names = ()
    max_spec_depth: Count = 0
    max_branch_factor: Count = 0
    verification_modes: Names = ()  # `target_model` among them

    model: Name = ""
    fingerprint: Name = ""  # equal fingerprints mean equal weights and tokenizer
    kernels: Name = ""  # with equal kernels too, answers are equal
    context: Count = 0  # tokens
    roles: Names = ()
    device_class: Name = ""
    serves_others: bool = False
    slots: Count = 0  # requests that it runs at once
    load: Count = 0  # requests running and queued
