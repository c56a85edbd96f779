"""The optional packages that training needs. Serving imports none of them."""

import shlex
import sys
from importlib.util import find_spec

from gnusnode.errors import GnusError


def require(*packages: str) -> None:
    """Raises `GnusError`, with what to install, unless all are there."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise GnusError(
            f"Training needs {', '.join(missing)}. In gnusnode's source folder, run "
            f"`deploy/install-training.sh {shlex.quote(sys.executable)}`. It takes torch's CPU "
            "build unless this machine has an NVIDIA GPU."
        )
