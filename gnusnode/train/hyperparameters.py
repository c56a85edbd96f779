"""The size and training schedule of each of the three heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from gnusnode.drafters.heads.file_format import HeadKind

RANK = 320
SHORTLIST = 3072


@dataclass(frozen=True)
class Hyperparameters:
    """The size and training schedule of one head."""

    width: int
    depths: tuple[float, ...]  # the share of examples that are a draft's 1st, 2nd... guess
    share: float  # of the time for training
    epochs: float  # it stops here, even with time to spare
    rate: float = 2e-3
    decay: float = 0.6
    dropout: float = 0.25


HYPERPARAMETERS: Mapping[HeadKind, Hyperparameters] = {
    "frozen_micro_mtp": Hyperparameters(384, (0.6, 0.2, 0.12, 0.08), share=0.6, epochs=16),
    # It starts from the MTP head where it can. A tree is only as good as its deeper levels.
    "tiny_causal_tree": Hyperparameters(
        384, (0.35, 0.3, 0.2, 0.15), share=0.2, epochs=4, rate=1e-3
    ),
    "micro_diffusion": Hyperparameters(256, (0.7, 0.15, 0.1, 0.05), share=0.2, epochs=30),
}


def hyperparameters_for(drafter: HeadKind, *, from_scratch: bool) -> Hyperparameters:
    """A tree with no MTP head to start from has as much to learn as that head had."""
    plan, chain = HYPERPARAMETERS[drafter], HYPERPARAMETERS["frozen_micro_mtp"]
    if drafter == "tiny_causal_tree" and from_scratch:
        return replace(plan, epochs=chain.epochs, rate=chain.rate)
    return plan
