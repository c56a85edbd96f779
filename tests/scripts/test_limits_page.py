import pytest

from gnusnode.api.http import middleware
from scripts.limits_page import row


def test_a_row_follows_the_constant_that_it_names(monkeypatch):
    monkeypatch.setattr(middleware, "MAX_BODY_BYTES", 3_500_000)
    limit = "{api.http.middleware.MAX_BODY_BYTES|MB} or {api.http.middleware.MAX_BODY_BYTES}"
    assert row("Body", limit, "413") == "| Body | 3.5 MB or 3,500,000 | 413 |\n"


def test_a_bare_number_is_refused():
    with pytest.raises(ValueError, match="'Body' has a bare number"):
        row("Body", "2 MB", "413")


@pytest.mark.parametrize("name", ["api.GONE", "gone.MAX", "model/kernels/c/plan.h:GONE"])
def test_a_name_that_is_not_in_the_code_is_refused(name):
    with pytest.raises(LookupError, match=name):
        row("Body", f"{{{name}}}", "413")
