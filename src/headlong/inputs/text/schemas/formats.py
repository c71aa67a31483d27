"""The patterns and ranges that `format` stands for. As the standard allows, an unlisted one is only an annotation."""

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"{_MINUTE}:[0-5]\d(?:\.\d+)?"  # few parsers take a leap second
_TIME = f"{_CLOCK}(?:[zZ]|[+-]{_MINUTE})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DURATION = rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    if not most:
        return ""
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" + ("" if least else "?")


def _ipv4_network(bits: int) -> str:
    """The bits of the host are zero."""
    steps = (2 ** min(max(8 * place - bits, 0), 8) for place in (1, 2, 3, 4))
    octets = (_OCTET if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})" for step in steps)
    return r"\.".join(octets) + f"/{bits}"


def _ipv6_network(groups: int) -> str:
    return f"{_groups(groups, groups)}::/(?:{'|'.join(map(str, range(16 * groups, 129)))})"


_IPV6 = f"(?:{_groups(8, 8)}|{'|'.join(f'{_groups(n, n)}::{_groups(0, 7 - n)}' for n in range(8))})"
_IPV4_INTERFACE = rf"{_IPV4}/(?:3[0-2]|[12]?\d)"
_IPV6_INTERFACE = rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([*map(_ipv6_network, range(8)), f"{_IPV6}/128"])

_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"


def _uri_char(others: str) -> str:
    return rf"(?:[a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//(?:{_uri_char(':')}*@)?(?:\[{_IPV6}\]|{_uri_char('')}*)(?::\d*)?"
_PATH = f"(?:/{_uri_char(':@/')}*)?"
_QUERY = rf"(?:\?{_uri_char(':@/?')}*)?(?:#{_uri_char(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_AUTHORITY}{_PATH}|/?(?:{_uri_char(':@')}+{_PATH})?){_QUERY}"
_RELATIVE_URI = f"(?:{_AUTHORITY}{_PATH}|/(?:{_uri_char(':@')}+{_PATH})?|{_uri_char('@')}+{_PATH})?{_QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_STANDARD = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
}
# Pydantic's, Zod's, schemars' and OpenAPI's own.
_CUSTOMARY = {
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "url": _URI,
    "multi-host-uri": _URI,
    "ip": f"{_IPV4}|{_IPV6}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "partial-date-time": f"{_DATE}T{_CLOCK}",
    "partial-time": _CLOCK,
    "decimal": r"-?\d+(?:\.\d+)?",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
}

INTEGER_RANGES = {
    **{f"int{bits or ''}": (-(2 ** ((bits or 64) - 1)), 2 ** ((bits or 64) - 1) - 1) for bits in (0, 8, 16, 32, 64)},
    **{f"uint{bits or ''}": (0, 2 ** (bits or 64) - 1) for bits in (0, 8, 16, 32, 64, 128)},
}


def format_pattern(name: str, *, has_pattern: bool) -> str | None:
    """A format that no standard defines gives way to a pattern that the schema has beside it."""
    body = _STANDARD.get(name) or (None if has_pattern else _CUSTOMARY.get(name))
    return body and f"^(?:{body})$"
