"""Whoever ships a bundle ships every dependency, so none may bind the rest to its own terms."""

import re

import pytest

from scripts.lock import closure, project

PERMISSIVE = re.compile(r"\b(MIT|0?BSD|Apache|ISC|PSF|Python Software|CC0|OLDAP|Zlib|Unlicense)\b")
COPYLEFT = re.compile(r"GPL|General Public|MPL|Mozilla|EPL|EUPL|CDDL|SSPL|BUSL|-NC\b")
# Their terms reach only their own files, which ship unchanged. docs/install.md names them.
WEAK_COPYLEFT = {"certifi": "MPL", "tqdm": "MPL", "zeroconf": "LGPL"}


def licence_of(metadata):
    """Older packages have no expression, and may give the licence's whole text."""
    classifiers = [each for each in metadata.get_all("Classifier", ()) if "License ::" in each]
    first_line = metadata.get("License", "").strip().partition("\n")[0]
    return metadata.get("License-Expression") or "; ".join([first_line, *classifiers])


def is_permissive(licence):
    return bool(PERMISSIVE.search(licence)) and not COPYLEFT.search(licence)


def test_every_dependency_is_permissive_or_a_known_exception():
    wanted = project()["dependencies"] + project()["optional-dependencies"]["train"]
    licences = {name: licence_of(found.metadata) for name, found in closure(wanted).items()}
    unexpected = {
        name: licence
        for name, licence in licences.items()
        if not (WEAK_COPYLEFT[name] in licence if name in WEAK_COPYLEFT else is_permissive(licence))
    }
    assert not unexpected


@pytest.mark.parametrize("licence", ["", "Proprietary", "GPL-3.0-only", "MIT AND AGPL-3.0"])
def test_an_unknown_or_binding_licence_would_be_noticed(licence):
    assert not is_permissive(licence)
