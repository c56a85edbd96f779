"""From a folder or a repository to one GGUF file."""

import shutil
from pathlib import Path

from gnusnode.errors import ModelError
from gnusnode.model.files import hub
from gnusnode.model.files.convert import convert, read_config
from gnusnode.model.files.names import Folder, Repository, precision
from gnusnode.model.files.precisions import PRECISIONS
from gnusnode.model.progress import Progress


def make_gguf(source: Folder | Repository, workspace: Path, progress: Progress) -> tuple[Path, str]:
    """A GGUF file somewhere in `workspace`, and where it came from."""
    if isinstance(source, Folder):
        return _converted(source.path, source.variant, workspace, progress), str(source.path)
    snapshot = hub.look_up(source)
    origin = f"{snapshot.repository}@{snapshot.commit}"
    downloads = _folder_for(snapshot.commit, workspace)
    if file := snapshot.gguf_file(source.variant):
        return snapshot.fetch(file, downloads, progress), f"{origin}:{file}"
    # Refuse what cannot be converted before the weights are fetched.
    variant = precision(source.variant)
    config = snapshot.fetch("config.json", downloads, progress)
    try:
        read_config(downloads)
    except ModelError:
        config.unlink()
        raise
    for file in snapshot.checkpoint_files():
        snapshot.fetch(file, downloads, progress)
    return _converted(downloads, variant, workspace, progress), origin


def _folder_for(commit: str, workspace: Path) -> Path:
    """Keep what an interrupted pull fetched, unless the branch has moved since."""
    downloads = workspace / commit
    if not downloads.exists():
        shutil.rmtree(workspace)
        downloads.mkdir(parents=True)
    return downloads


def _converted(folder: Path, variant: str, workspace: Path, progress: Progress) -> Path:
    target = workspace / "converted"
    try:
        convert(folder, target, PRECISIONS[variant], progress)
    except BaseException:
        target.unlink(missing_ok=True)
        raise
    return target
