"""Reading the settings.

Flags beat `GNUSNODE_*` variables, which beat the home's `config.toml`, which beats the manifest.
"""

import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args, get_origin, get_type_hints

import msgspec
import structlog
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from gnusnode.base.config_field import FieldRule, setting
from gnusnode.base.constants import Json
from gnusnode.base.errors import SettingError
from gnusnode.base.home import Home
from gnusnode.base.tenants import TenantSettings, read_key
from gnusnode.fleet.manifest.applied import FleetLayer, read_applied, swarm_mark
from gnusnode.fleet.settings import NodeSettings
from gnusnode.inference.api.settings import ApiSettings
from gnusnode.inference.drafters.heads.settings import HeadSettings
from gnusnode.inference.engine.settings import EngineSettings
from gnusnode.inference.model.files import names
from gnusnode.inference.model.settings import AUTO, ModelSettings
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.inference.verifiers.settings import VerifySettings
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.teaching.specialists.settings import SpecialistSettings

log = structlog.get_logger()

FORMAT = 1
PREFIX = "GNUSNODE_"
NOT_SETTINGS = ("GNUSNODE_HOME", "GNUSNODE_CACHE")
NAME = "NAME"  # stands in a key for any name that the operator chooses
MANIFEST, SWARM = "manifest", "the swarm"  # as sources
_MODEL_NAMES = ("model.name", "model.default", "verify.judge")  # each is a name or a path
_MUST_BE = {  # by the start of the type of pydantic's error
    "greater": "at least {low}",
    "less": "at most {high}",
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "tuple": "a list",
    "literal": "one of {choices}; the nearest is {nearest}",
}


@dataclass(frozen=True)
class LogSettings:
    """The `[log]` table."""

    level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "The lowest level that is logged.", manifest=True
    )
    format: Literal["text", "json"] = setting("text", "The format of the log, on standard error.")


@dataclass(frozen=True)
class Config:
    """All settings."""

    safe_mode: bool = setting(False, "Turn off speculation, learning and the swarm.")
    node: NodeSettings = setting(NodeSettings(), "This device, as its fleet knows it.")
    model: ModelSettings = setting(ModelSettings(), "The model and how it runs.")
    engine: EngineSettings = setting(EngineSettings(), "The queue and the prompt cache.")
    api: ApiSettings = setting(ApiSettings(), "The socket, and who may use it.")
    vtg: VtgSettings = setting(VtgSettings(), "The graph's shard.")
    swarm: SwarmSettings = setting(SwarmSettings(), "Peers.")
    tenants: Mapping[str, TenantSettings] = setting({}, "One table for each tenant.")
    verify: VerifySettings = setting(VerifySettings(), "Roles and verifiers.")
    heads: HeadSettings = setting(HeadSettings(), "Neural drafters.")
    specialists: SpecialistSettings = setting(SpecialistSettings(), "What the node was taught.")
    policy: PolicySettings = setting(PolicySettings(), "The speculation policy and its limits.")
    log: LogSettings = setting(LogSettings(), "The log.")

    @property
    def answering(self) -> tuple[object, ...]:
        """What can change an answer, or make it fail. Drafting changes only its speed."""
        api, engine = self.api, self.engine
        limits = api.max_tokens, api.deadline_s, engine.queue, engine.stall_s
        model = replace(self.model, threads=None)
        return model, self.verify, self.swarm.route, api.tenant, api.parallel_tool_calls, limits


Key = tuple[str, ...]
_CONFIG = TypeAdapter(Config)


@dataclass(frozen=True)
class SettingSpec:
    """One setting, as it is declared."""

    key: Key
    kind: Any
    default: Any
    rule: FieldRule

    @property
    def name(self) -> str:
        return ".".join(self.key)

    @property
    def choices(self) -> tuple[str, ...]:
        """Those of a Literal, or of a tuple's items."""
        kind = get_args(self.kind)[0] if get_origin(self.kind) is tuple else self.kind
        return get_args(kind) if get_origin(kind) is Literal else ()

    def matches(self, key: Key) -> bool:
        return len(key) == len(self.key) and all(
            mine in (theirs, NAME) for mine, theirs in zip(self.key, key, strict=True)
        )


@dataclass(frozen=True)
class RawSetting:
    """One value, as somebody wrote it."""

    key: Key
    value: Any
    source: str
    folder: Path  # where a relative path starts

    @property
    def name(self) -> str:
        return ".".join(self.key)


@dataclass(frozen=True)
class Sources:
    """All that a configuration is made from, as it was when it was read."""

    home: Home
    own: tuple[RawSetting, ...] = ()  # the device's file, variables and flags, in that order
    fleet: FleetLayer = field(default_factory=FleetLayer)
    swarm: str = ""  # the mark of the swarm whose manifest may set `fleet`
    first_model: str | None = None  # stands for `auto` in a new home that joins a swarm
    after_restart: Json = field(default_factory=dict)  # values that a reload could not apply

    @cached_property
    def config(self) -> Config:
        """Raises `SettingError`."""
        check_fleet_settings(self.fleet.settings, MANIFEST)
        return _configure(self._given)

    @cached_property
    def overridden(self) -> frozenset[str]:
        """What the manifest sets, and the device's own configuration beats."""
        asked = (each.name for each in self._from_fleet())
        return frozenset(key for key in asked if self._origins[key] != MANIFEST)

    @property
    def runs_first_model(self) -> bool:
        return self._origins.get("model.name") == SWARM

    def read_again(self, flags: Sequence[str]) -> "Sources":
        """For a reload, which keeps the settings that only a restart can change."""
        new = replace(read_sources(self.home, flags), first_model=self.first_model)
        if new.swarm == self.swarm:
            new = replace(new, fleet=self.fleet)
        fixed = {entry.key: entry.name for entry in entries() if entry.rule.restart}
        kept = [each for each in self.own if each.key in fixed]
        fresh = [each for each in new.own if each.key not in fixed]
        now, asked = _values(self.config), _values(new.config)
        later = {name: asked[name] for name in fixed.values() if asked[name] != now[name]}
        if later:
            log.warning("some settings change only with a restart", settings=list(later))
        return replace(new, own=(*fresh, *kept), after_restart=later)

    def describe(self) -> Json:
        """Each setting's value and source, by key."""
        described = {
            key: {"value": value, "source": self._origins.get(key, "default")}
            for key, value in _values(self.config).items()
        }
        for key in self.overridden:
            described[key]["overrides"] = MANIFEST
        for key, value in self.after_restart.items():
            described[key]["after_restart"] = value
        return described

    @cached_property
    def _origins(self) -> dict[str, str]:
        return {each.name: each.source for each in self._given}

    @property
    def _given(self) -> list[RawSetting]:
        model = ("model", "name")
        named = [each for each in self.own if each.key == model]
        own = self.own
        if named and str(named[-1].value).strip() == AUTO:  # which leaves the choice to the fleet
            own = tuple(each for each in own if each.key != model)
        first = [RawSetting(model, self.first_model, SWARM, self.home.path)]
        return [*(first if self.first_model else ()), *self._from_fleet(), *own]

    def _from_fleet(self) -> Iterator[RawSetting]:
        folder = self.home.fleet_files
        model = {"model.name": str(folder / self.fleet.model)} if self.fleet.model else {}
        for key, value in (self.fleet.settings | model).items():
            yield RawSetting(tuple(key.split(".")), value, MANIFEST, folder)


def load_config(home: Home, overrides: Sequence[str] = ()) -> Config:
    return read_sources(home, overrides).config


def read_sources(home: Home, overrides: Sequence[str] = ()) -> Sources:
    given = *_from_file(home.config), *_from_environment(), *_from_flags(overrides)
    sources = Sources(home, given)
    swarm = sources.config.swarm
    with suppress(SettingError):  # whoever needs the key says what is wrong with it
        if swarm.key_file:
            sources = replace(sources, swarm=swarm_mark(swarm.name, read_key(swarm.key_file)))
    # A command beside a stopped node may lack the flag that names the key.
    if sources.swarm in ((applied := read_applied(home)).swarm, ""):
        try:
            (layered := replace(sources, fleet=applied.layer)).config  # noqa: B018 - it may raise
        except SettingError as error:  # as after a downgrade
            log.warning("the manifest's settings are not used", cause=str(error))
        else:
            return layered
    return sources


def check_fleet_settings(settings: Mapping[str, str], source: str) -> None:
    given = [RawSetting(tuple(k.split(".")), v, source, Path()) for k, v in settings.items()]
    allowed = [entry for entry in entries() if entry.rule.manifest]
    for each in given:
        if not _entry_for(each, hints=allowed).rule.manifest:
            raise SettingError(
                f"{source}: only the device itself may set {each.name}. A manifest never sets a "
                "command, a path, a key, an address or a privacy setting, nor what could cut a "
                "device off."
            )
    _configure(given)


@cache
def entries(section: Any = Config, prefix: Key = ()) -> tuple[SettingSpec, ...]:
    found: list[SettingSpec] = []
    kinds, defaults = get_type_hints(section), section()
    for each in fields(section):
        key, kind, default = (*prefix, each.name), kinds[each.name], getattr(defaults, each.name)
        if get_origin(kind) is Mapping:
            key, kind, default = (*key, NAME), get_args(kind)[1], None
        if is_dataclass(kind):
            found += entries(cast(type, kind), key)
        else:
            found.append(SettingSpec(key, kind, default, each.metadata["rule"]))
    return tuple(found)


def _entry_for(given: RawSetting, hints: Iterable[SettingSpec]) -> SettingSpec:
    for entry in entries():
        if entry.matches(given.key):
            return entry
    # By the last word, since any two settings of one section look alike.
    last = given.key[-1].lower()
    alike = [entry.name for entry in hints if difflib.get_close_matches(last, entry.key[-1:])]
    hint = f"Did you mean {_nearest(given.name, alike)}?" if alike else "See docs/configuration.md."
    raise SettingError(f"{given.source}: there is no setting {given.name}. {hint}")


def _values(section: Any, prefix: str = "") -> Json:
    """Each setting of a `Config`, as JSON, by key."""
    values: Json = {}
    for name, value in (section if isinstance(section, Mapping) else vars(section)).items():
        if is_dataclass(value) or isinstance(value, Mapping):
            values |= _values(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = msgspec.to_builtins(value, enc_hook=str)
    return values


def _configure(settings: Iterable[RawSetting]) -> Config:
    values: Json = {}
    for given in settings:
        try:
            value = _convert(given, _entry_for(given, hints=entries()))
        except ValueError as error:
            message = f"{given.source}: {given.name} is {given.value!r}, but {error}."
            raise SettingError(message) from None
        table = values
        for part in given.key[:-1]:
            table = table.setdefault(part, {})
        table[given.key[-1]] = value
    return _CONFIG.validate_python(values)


def _from_file(path: Path) -> Iterator[RawSetting]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SettingError(f"{path} is not valid TOML: {error}.") from None
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise SettingError(f"{path} has format {version!r}; this gnusnode reads format {FORMAT}.")

    def walk(table: dict[str, Any], prefix: Key) -> Iterator[RawSetting]:
        for name, value in table.items():
            if prefix == ("tenants",) and value == {}:
                value = {"public": False}  # A bare table still declares its tenant.
            if isinstance(value, dict):
                yield from walk(value, (*prefix, name))
            else:
                yield RawSetting((*prefix, name), value, str(path), path.parent)

    yield from walk(document, ())


def _from_environment() -> Iterator[RawSetting]:
    """`GNUSNODE_MODEL_THREADS`; or, with a chosen name, `GNUSNODE_TENANTS__ACME__KEY_FILE`."""
    keys = {PREFIX + "_".join(entry.key).upper(): entry.key for entry in entries()}
    for name, value in os.environ.items():
        if not name.startswith(PREFIX) or name in NOT_SETTINGS:
            continue
        if name in keys or "__" in name:
            key = keys.get(name) or tuple(name.removeprefix(PREFIX).lower().split("__"))
            yield RawSetting(key, value, name, Path.cwd())
        else:
            log.warning("ignoring unknown variable", name=name, nearest=_nearest(name, keys))


def _from_flags(overrides: Sequence[str]) -> Iterator[RawSetting]:
    for override in overrides:
        name, equals, value = override.partition("=")
        if not equals:
            raise SettingError(f"--set takes KEY=VALUE, as in model.threads=2, not {override!r}.")
        yield RawSetting(tuple(name.strip().split(".")), value, "--set", Path.cwd())


def _convert(given: RawSetting, entry: SettingSpec) -> Any:
    """A value of the declared type, from TOML or from text. A ValueError says what it must be."""
    value, low, high = given.value, entry.rule.low, entry.rule.high
    if isinstance(value, str):
        value = _from_text(value.strip(), entry.kind)
    elif low is not None:
        value = str(value)  # or pydantic would take `true` for 1
    kind: Any = Annotated[entry.kind, Field(ge=low, le=high)]
    try:
        value = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        must = _MUST_BE.get(error["type"].split("_")[0], "text in quotes")
        choices = ", ".join(entry.choices)
        nearest = _nearest(str(error["input"]).lower(), entry.choices)
        must = must.format(low=low, high=high, choices=choices, nearest=nearest)
        raise ValueError(f"must be {must}") from None
    if given.name in _MODEL_NAMES:
        return value and names.locate(value, given.folder)
    try:
        return given.folder / value.expanduser() if isinstance(value, Path) else value
    except RuntimeError:
        raise ValueError("starts at the home of an unknown user") from None


def _from_text(text: str, kind: Any) -> Any:
    if "\0" in text:
        raise ValueError("must not hold a null character")
    if get_origin(kind) is not tuple:
        return None if text == "" and type(None) in get_args(kind) else text
    if not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        return tomllib.loads(f"items = {text}")["items"]
    except tomllib.TOMLDecodeError:
        raise ValueError('must be a list such as ["a", "b"], or a,b') from None


def _nearest(word: str, choices: Iterable[str]) -> str:
    return "".join(difflib.get_close_matches(word, list(choices), n=1, cutoff=0))
