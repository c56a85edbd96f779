"""Reading the settings.

Flags beat `GNUSNODE_*` variables, which beat the home's `config.toml`, which beats the manifest.
"""

import difflib
import math
import os
import tomllib
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import structlog

from gnusnode.api.settings import ApiSettings
from gnusnode.config_field import FieldRule, setting
from gnusnode.constants import Json
from gnusnode.drafters.heads.settings import HeadSettings
from gnusnode.engine.settings import EngineSettings
from gnusnode.errors import SettingError
from gnusnode.fleet.manifest.allowed import ALLOWED
from gnusnode.fleet.manifest.applied import FleetLayer, read_applied, swarm_mark
from gnusnode.fleet.settings import NodeSettings
from gnusnode.home import Home
from gnusnode.model.files import names
from gnusnode.model.settings import AUTO, ModelSettings
from gnusnode.policy.settings import PolicySettings
from gnusnode.specialists.settings import SpecialistSettings
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.tenants import TenantSettings, read_key
from gnusnode.verifiers.settings import VerifySettings
from gnusnode.vtg.settings import VtgSettings

log = structlog.get_logger()

FORMAT = 1
PREFIX = "GNUSNODE_"
NOT_SETTINGS = ("GNUSNODE_HOME", "GNUSNODE_CACHE")
NAME = "NAME"  # stands in a key for any name that the operator chooses
MANIFEST, SWARM = "manifest", "the swarm"  # as sources
_MODEL_NAMES = ("model.name", "model.default", "verify.judge")  # each is a name or a path


@dataclass(frozen=True)
class LogSettings:
    """The `[log]` table."""

    level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "The least that is logged."
    )
    format: Literal["text", "json"] = setting("text", "How lines are written to standard error.")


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


Key = tuple[str, ...]


@dataclass(frozen=True)
class SettingSpec:
    """One setting, as it is declared."""

    key: Key
    kind: Any
    default: Any
    rule: FieldRule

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


@dataclass(frozen=True)
class Sources:
    """All that a configuration is made from, as it was when it was read."""

    home: Home
    own: tuple[RawSetting, ...] = ()  # the device's file, variables and flags, in that order
    fleet: FleetLayer = field(default_factory=FleetLayer)
    swarm: str = ""  # the mark of the swarm whose manifest may set `fleet`
    first_model: str | None = None  # stands for `auto` in a new home that joins a swarm

    @cached_property
    def config(self) -> Config:
        """Raises `SettingError`."""
        check_fleet_settings(self.fleet.settings, MANIFEST)
        return _configure(self._given)

    @cached_property
    def overridden(self) -> frozenset[str]:
        """What the manifest sets, and the device's own configuration beats."""
        asked = (".".join(each.key) for each in self._from_fleet())
        return frozenset(key for key in asked if self._origins[key] != MANIFEST)

    @property
    def runs_first_model(self) -> bool:
        return self._origins.get("model.name") == SWARM

    def read_again(self, flags: Sequence[str]) -> "Sources":
        new = replace(read_sources(self.home, flags), first_model=self.first_model)
        return replace(new, fleet=self.fleet) if new.swarm == self.swarm else new

    def describe(self) -> Json:
        """Each setting's value and source, by key."""
        return {
            key: {
                "value": msgspec.to_builtins(value, enc_hook=str),
                "source": self._origins.get(key, "default"),
            }
            | ({"overrides": MANIFEST} if key in self.overridden else {})
            for key, value in _settings_in(self.config)
        }

    @cached_property
    def _origins(self) -> dict[str, str]:
        return {".".join(each.key): each.source for each in self._given}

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
    given = *_from_file(home.config), *_from_environment(list(entries())), *_from_flags(overrides)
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
    for key in settings:
        if key not in ALLOWED:
            if not any(entry.matches(tuple(key.split("."))) for entry in entries()):
                hint = _nearest(key, ALLOWED)
                raise SettingError(f"{source}: there is no setting {key}. Did you mean {hint}?")
            raise SettingError(
                f"{source}: only the device itself may set {key}. A manifest never sets a command, "
                "a path, a key, an address or a privacy setting, nor what could cut a device off."
            )
    _configure(RawSetting(tuple(k.split(".")), v, source, Path()) for k, v in settings.items())


def entries(section: Any = Config, prefix: Key = ()) -> Iterator[SettingSpec]:
    kinds, defaults = get_type_hints(section), section()
    for each in fields(section):
        key, kind, default = (*prefix, each.name), kinds[each.name], getattr(defaults, each.name)
        if get_origin(kind) is Mapping:
            key, kind, default = (*key, NAME), get_args(kind)[1], None
        if is_dataclass(kind):
            yield from entries(kind, key)
        else:
            yield SettingSpec(key, kind, default, each.metadata["rule"])


def _settings_in(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The key and value of each setting in a `Config`."""
    for name, value in (section if isinstance(section, Mapping) else vars(section)).items():
        if is_dataclass(value) or isinstance(value, Mapping):
            yield from _settings_in(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _configure(settings: Iterable[RawSetting]) -> Config:
    known = list(entries())
    values: dict[str, Any] = {}
    for given in settings:
        entry = next((entry for entry in known if entry.matches(given.key)), None)
        name = ".".join(given.key)
        if entry is None:
            hint = _nearest(name, (".".join(entry.key) for entry in known))
            raise SettingError(f"{given.source}: there is no setting {name}. Did you mean {hint}?")
        try:
            value = _convert(given.value, entry.kind, entry.rule, given.folder)
        except ValueError as error:
            raise SettingError(f"{given.source}: {name} is {given.value!r}, but {error}.") from None
        if name in _MODEL_NAMES:
            value = names.locate(value, given.folder)
        table = values
        for part in given.key[:-1]:
            table = table.setdefault(part, {})
        table[given.key[-1]] = value
    config: Config = _build(Config, values)
    return config


def _build(kind: Any, value: Any) -> Any:
    if get_origin(kind) is Mapping:
        return {name: _build(get_args(kind)[1], item) for name, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = get_type_hints(kind)
        return kind(**{name: _build(kinds[name], item) for name, item in value.items()})
    return value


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


def _from_environment(known: list[SettingSpec]) -> Iterator[RawSetting]:
    """`GNUSNODE_MODEL_THREADS`; or, with a chosen name, `GNUSNODE_TENANTS__ACME__KEY_FILE`."""
    keys = {PREFIX + "_".join(entry.key).upper(): entry.key for entry in known}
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


def _convert(value: Any, kind: Any, rule: FieldRule, folder: Path) -> Any:
    """A value of the declared type, from TOML or from text. A ValueError says what it must be."""
    value = value.strip() if isinstance(value, str) else value
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return None if value == "" else _convert(value, options[0], rule, folder)
    if origin is tuple:
        # A command's arguments are kept exactly as they were written.
        keep = options[0] is str
        return tuple(
            item if keep and isinstance(item, str) else _convert(item, options[0], rule, folder)
            for item in _items(value)
        )
    if origin is Literal:
        if value not in options:
            nearest = _nearest(str(value), options)
            raise ValueError(f"must be one of {', '.join(options)}; the nearest is {nearest}")
        return value
    if kind is bool:
        return _flag(value)
    if kind in (int, float):
        return _number(value, kind, rule)
    if not isinstance(value, str):
        raise ValueError("must be text in quotes")
    if "\0" in value:
        raise ValueError("must not hold a null character")
    try:
        return folder / Path(value).expanduser() if kind is Path else value
    except RuntimeError:
        raise ValueError("starts at the home of an unknown user") from None


def _items(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        try:
            value = tomllib.loads(f"items = {value}")["items"]
        except tomllib.TOMLDecodeError:
            raise ValueError('must be a list such as ["a", "b"], or a,b') from None
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if not isinstance(value, list):
        raise ValueError("must be a list")
    return value


def _flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "on", "yes", "1", "false", "off", "no", "0"):
        raise ValueError("must be true or false")
    return word in ("true", "on", "yes", "1")


def _number(value: Any, kind: type[float], rule: FieldRule) -> float:
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if not -math.inf < number < math.inf:
        raise ValueError("must be a whole number" if kind is int else "must be a number")
    if rule.low is not None and number < rule.low:
        raise ValueError(f"must be at least {rule.low}")
    if rule.high is not None and number > rule.high:
        raise ValueError(f"must be at most {rule.high}")
    return number


def _nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]
