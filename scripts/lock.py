"""Print the installed version of everything that gnusnode and its extras depend on."""

import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


def closure(requirements):
    """The distributions that these requirements bring in, by name."""
    found, seen = {}, set()
    waiting = [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        found[name] = distribution(name)
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, found[name].requires or ())
                waiting += [n for n in needs if not n.marker or n.marker.evaluate({"extra": extra})]
    return dict(sorted(found.items()))


def project():
    return tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


if __name__ == "__main__":
    extras = project()["optional-dependencies"].values()
    print("# Written by `make lock`.")
    for name, found in closure(sum(extras, project()["dependencies"])).items():
        print(f"{name}=={Version(found.version).public}")  # torch's `+cpu` is one build of several
