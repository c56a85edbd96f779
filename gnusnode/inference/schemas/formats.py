"""The strings that a grammar allows for each `format`: valid ones, of a bounded length."""

from functools import cache

from gnusnode.inference.schemas.patterns import Regex, read_pattern

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_LAST_DAYS = r"(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DAY = rf"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|{_LAST_DAYS})"
_DATE = rf"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"

_N = r"\d{1,6}"
_HOURS = rf"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = rf"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_LABEL = r"[A-Za-z0-9]{1,30}(?:-[A-Za-z0-9]{1,15}){0,2}"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,5}}"
_MAILBOX = r"[\w%+'-]{1,32}(?:\.[\w%+'-]{1,15}){0,3}"
_OCTET, _HEX = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_IPV4, _PIECE = rf"{_OCTET}(?:\.{_OCTET}){{3}}", f"{_HEX}{{1,4}}"


def _pieces(least: int, most: int) -> str:
    some = f"{_PIECE}(?::{_PIECE}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
    return some if least else f"(?:{some})?"


_SHORT_IPV6 = "|".join(f"{_pieces(n, n)}::{_pieces(0, 7 - n)}" for n in range(8))
_IPV6 = f"(?:{_pieces(8, 8)}|{_SHORT_IPV6})"
_IPV4_RANGE, _IPV6_RANGE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)", rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"

_PATH = rf"(?:[\w.~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_AFTER_HOST = rf"(?:[/?]{_PATH}{{0,2000}})?(?:#{_PATH}{{0,200}})?"
_AUTHORITY = rf"(?:[\w.~:-]{{1,64}}@)?(?:{_HOST}|\[{_IPV6}\])(?::[1-9]\d{{0,4}})?"
_URI = rf"[a-z][a-z0-9+]{{0,23}}:(?://(?:{_AUTHORITY})?{_AFTER_HOST}|[\w+]{_PATH}{{0,2000}})"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)",
    "email": rf"{_MAILBOX}@(?:{_LABEL}\.){{1,4}}[A-Za-z]{{2,24}}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(_HEX, _HEX),
    # The rest are pydantic's.
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_RANGE,
    "ipv6interface": _IPV6_RANGE,
    "ipv4network": _IPV4_RANGE,
    "ipv6network": _IPV6_RANGE,
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
}
_FORMATS |= {f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)}


def format_pattern(name: str) -> Regex | None:
    """None for a format that is left to the verifier, or that nobody checks."""
    return _read(name) if name in _FORMATS else None


@cache
def _read(name: str) -> Regex:
    return read_pattern(f"^(?:{_FORMATS[name]})$").tree
