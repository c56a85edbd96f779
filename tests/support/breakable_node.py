"""`gnusnode`, with a bug in each function that the file at $BROKEN names at the moment."""

import os
from functools import wraps
from pathlib import Path

from gnusnode.cli.main import main
from gnusnode.inference.api.family_stats import FamilyStats
from gnusnode.inference.chat.attempt import Attempt
from gnusnode.inference.drafters.context_lookup import ContextLookup, NgramSearch
from gnusnode.inference.drafters.heads.recent_answers import RecentAnswers
from gnusnode.inference.drafters.heads.store import HeadStore
from gnusnode.inference.engine.speculation.draft_tree import DraftBuilder
from gnusnode.inference.policy.calibration import Calibration, Estimate, Estimator
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.learning.learner import Learner
from gnusnode.inference.policy.service import PolicyService
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.lookup import GraphLookup
from gnusnode.node.inference import InferenceServices

SECRET = "words of a prompt"

# Each function, and the part that its failure is put down to.
PARTS = {
    (ContextLookup, "open"): "context_lookup",
    (NgramSearch, "__call__"): "context_lookup",
    (Graph, "reader"): "vtg_lookup",
    (GraphLookup, "follow"): "vtg_lookup",
    (Graph, "learn"): "the graph",
    (Graph, "_audit"): "the graph",
    (Graph, "rebuild_peer_edges"): "the graph",
    (Graph, "publish"): "the graph",
    (Graph, "flush"): "the graph",
    (HeadStore, "choose"): "frozen_micro_mtp",
    (RecentAnswers, "keep"): "the heads",
    (Calibration, "open"): "drafting",
    (Estimator, "estimate"): "drafting",
    (Estimate, "learn"): "drafting",
    (Calibration, "offset"): "learning",
    (DraftBuilder, "follow"): "drafting",
    (CostCurve, "cheapest_row"): "the scheduler",
    (PolicyService, "decide"): "the policy",
    (PolicyService, "observe"): "the policy",
    (PolicyService, "wants_trace"): "tracing",
    (Learner, "_may_vote"): "the policy",
    (InferenceServices, "_learn"): "learning",
    (FamilyStats, "add"): "statistics and feedback",
}
ESSENTIAL = (Attempt, "answer")


def name_of(owner, method):
    return f"{owner.__name__}.{method}"


def _make_breakable(owner, method):
    sound = getattr(owner, method)

    @wraps(sound)
    def breakable(*arguments, **options):
        if name_of(owner, method) in Path(os.environ["BROKEN"]).read_text().split():
            raise KeyError(SECRET)
        return sound(*arguments, **options)

    setattr(owner, method, breakable)


if __name__ == "__main__":
    for function in *PARTS, ESSENTIAL:
        _make_breakable(*function)
    main()
