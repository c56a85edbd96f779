import sys

import pytest

from scripts.limits_page import fill, modules_by_constant


def test_a_row_follows_the_constant_that_it_names(monkeypatch):
    assert fill("{MAX_MESSAGES}") == "2,048"
    [module] = modules_by_constant()["MAX_MESSAGES"]
    monkeypatch.setattr(sys.modules[module], "MAX_MESSAGES", 3_500_000)
    row = "| Body | {MAX_MESSAGES|MB} or {MAX_MESSAGES} | 413 |\n"
    assert fill(row) == "| Body | 3.5 MB or 3,500,000 | 413 |\n"


def test_a_bare_number_is_refused():
    with pytest.raises(ValueError, match="'Body' has a bare number"):
        fill("| Body | 2 MB | 413 |\n")


@pytest.mark.parametrize("name", ["GONE", "nowhere/MAX_MESSAGES"])
def test_a_name_that_is_not_in_the_code_is_refused(name):
    with pytest.raises(LookupError, match=f"{name}, which is not in the code"):
        fill(f"{{{name}}}")


def test_a_name_that_recurs_needs_a_word_of_its_path():
    with pytest.raises(LookupError, match="Add a word of its path"):
        fill("{MAX_BYTES}")
    assert fill("{responses/MAX_BYTES|MB}") == "8 MB"
