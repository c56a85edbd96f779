import pytest

from gnusnode.inference.api.http.errors import NotFound
from gnusnode.inference.api.responses import store
from tests.support.http_clients import user


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 2500)])
def test_a_full_store_drops_the_tenants_own_least_recently_used(monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    kept, turns = store.ResponseStore(), user("x" * 1000)
    for tenant, name in ("bolt", "z"), ("acme", "a"), ("acme", "b"):
        kept.add(tenant, {"id": name, "output": []}, turns)
    kept.conversation("acme", "a")
    kept.add("acme", {"id": "c", "output": []}, turns)
    with pytest.raises(NotFound):
        kept.conversation("acme", "b")
    for tenant, name in ("bolt", "z"), ("acme", "a"), ("acme", "c"):
        assert kept.conversation(tenant, name) == turns
