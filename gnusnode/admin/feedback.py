"""What `gnusnode feedback` does. The daemon serves it, and without one the command calls it."""

from gnusnode.api.backend import Control
from gnusnode.constants import Json
from gnusnode.errors import BadRequest
from gnusnode.feedback.store import FeedbackStore


def feedback_controls(store: FeedbackStore) -> Control:
    async def export(arguments: Json) -> Json:
        tenant = arguments.get("tenant")
        if not isinstance(tenant, str) or not (tenant in store.tenants or store.holds(tenant)):
            raise BadRequest(
                f"This node keeps no feedback for the tenant {tenant!r}. Set "
                f"tenants.{tenant}.keep_feedback = true."
            )
        return {"lines": await store.read(tenant)}

    return {"feedback/export": export}
