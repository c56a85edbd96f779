"""From settings to a model that is ready to run."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import structlog

from gnusnode.base.constants import MB
from gnusnode.base.errors import ModelError, SettingError, explained
from gnusnode.base.home import Home
from gnusnode.inference.model.default import (
    choose_model,
    is_from_manifest,
    kept_model,
    record_model,
)
from gnusnode.inference.model.files import cache
from gnusnode.inference.model.files.copies import unchanging
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.progress import Progress
from gnusnode.inference.model.sampling import RecommendedSampling
from gnusnode.inference.model.settings import AUTO, ModelSettings
from gnusnode.inference.model.template import Template
from gnusnode.inference.model.tokenizer import Tokenizer

log = structlog.get_logger()

ENVELOPE_MB = 350  # §24.2
_KERNELS = "kernels.json"


@dataclass(frozen=True)
class Model:
    """A loaded model, with its tokenizer and template."""

    name: str
    path: Path  # of the file in use, which is a copy if the operator named a file
    size_bytes: int
    fingerprint: bytes  # the file's SHA-256: nodes share a graph only where it is equal
    settings: ModelSettings
    runtime: LlamaContext
    tokenizer: Tokenizer
    template: Template
    stop_tokens: frozenset[int]
    held: ExitStack  # a lock that keeps `path` from being deleted, until it is collected

    @cached_property
    def sampling(self) -> RecommendedSampling:
        """What the model's file recommends."""
        return RecommendedSampling.read(self.runtime.header.metadata)


def load_model(
    settings: ModelSettings,
    *,
    record: Path | None = None,
    progress: Progress | None = None,
    in_place: bool = False,
) -> Model:
    """Pull the model if need be, and open it.

    `record` is where the choice of kernels is kept. `in_place` says that nobody writes to the file.
    """
    own_template = _read_template(settings.template_file) if settings.template_file else None
    named, fingerprint = cache.resolve_sound(settings.name, progress)
    size_bytes = named.stat().st_size
    _check_budget(settings, size_bytes)
    held = ExitStack()
    path = named if in_place else held.enter_context(unchanging(named, fingerprint))
    try:
        runtime = open_context(path, settings, record=record)
    except ModelError as error:
        held.close()
        raise ModelError(str(error).replace(str(path), str(named))) from None
    try:
        tokenizer = Tokenizer(runtime.vocab)
        source = own_template or runtime.header.metadata.get("tokenizer.chat_template") or ""
        template = Template(source, tokenizer)
        stops = tokenizer.ends | {_stop_token(text, tokenizer) for text in settings.stop_tokens}
    except BaseException:
        runtime.close()
        held.close()
        raise
    name = public_name(settings.name)
    return Model(
        name, path, size_bytes, fingerprint, settings, runtime, tokenizer, template, stops, held
    )


def load_in_home(home: Home, settings: ModelSettings, progress: Progress | None = None) -> Model:
    """As `load_model`, for a name that may be `auto`. A named model does not become the home's."""
    kept = kept_model(home)  # before loading rewrites what a released home's is inferred from
    chosen = choose_model(settings, home)
    path, fetched = Path(chosen.name), is_from_manifest(home, chosen.name)
    if fetched and cache.fingerprint(path).hex() != path.parent.name:
        raise ModelError(f"{path} is damaged.")
    model = load_model(chosen, record=home.path / _KERNELS, progress=progress, in_place=fetched)
    record_model(home, chosen.name if settings.name == AUTO else kept)
    return model


def load_again(home: Home, model: Model) -> Model:
    """A second instance, from the same bytes, whatever has become of the files that were named."""
    runtime = open_context(model.path, model.settings, record=home.path / _KERNELS)
    tokenizer = Tokenizer(runtime.vocab)
    template = Template(model.template.source, tokenizer)
    return replace(model, runtime=runtime, tokenizer=tokenizer, template=template)


def public_name(name: str) -> str:
    """Clients and peers see the name, so it leaves out where a file lies."""
    path = Path(name).expanduser()
    if path.is_absolute() or path.exists():
        return path.absolute().name.removesuffix(".gguf")
    return name


def _check_budget(settings: ModelSettings, size_bytes: int) -> None:
    size_mb = -(-size_bytes // MB)
    if settings.budget_mb is None:
        if size_mb > ENVELOPE_MB:
            log.warning("large model for a small device", size_mb=size_mb, usual_mb=ENVELOPE_MB)
    elif size_mb > settings.budget_mb:
        raise ModelError(
            f"{settings.name} takes {size_mb} MB, and model.budget_mb is {settings.budget_mb}. "
            "Name a smaller model or precision, or raise the budget."
        )


def _read_template(path: Path) -> str:
    try:
        with explained(f"Cannot read model.template_file {path}", SettingError):
            source = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SettingError(f"model.template_file {path} is not UTF-8 text.") from None
    if not source.strip():
        raise SettingError(f"model.template_file {path} is empty.")
    return source


def _stop_token(text: str, tokenizer: Tokenizer) -> int:
    tokens = tokenizer.encode(text, special=True)
    if len(tokens) != 1:
        raise SettingError(
            f"model.stop_tokens: {text!r} is {len(tokens)} tokens for this model, not one. "
            "A request's `stop` takes any text."
        )
    return tokens[0]
