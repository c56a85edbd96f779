"""A node of a command's own: the real one may hold its home, and must learn nothing from it."""

import shutil
from contextlib import suppress
from pathlib import Path

from gnusnode.config import Config
from gnusnode.home import Home, make_folder
from gnusnode.model.settings import ModelSettings
from gnusnode.policy.settings import PolicySettings
from gnusnode.specialists.settings import SpecialistSettings


def scratch_home(real: Home, folder: Path) -> Home:
    """It starts with the real home's measurements, which saves taking them again."""
    make_folder(folder)
    for name in "costs.json", "kernels.json":
        with suppress(OSError):
            shutil.copy(real.path / name, folder)
    return Home(folder)


def scratch_config(model: ModelSettings) -> Config:
    """It has none of the real node's keys, tenants or verifiers."""
    roomy = SpecialistSettings(budget_mb=1000)  # for whatever the real node holds
    return Config(model=model, policy=PolicySettings(learn=False), specialists=roomy)
