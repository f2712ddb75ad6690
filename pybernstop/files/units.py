"""Units of length and time, which every format spells in its own way."""

from __future__ import annotations

import re

# Each symbol with its size in metres or seconds, and its full name.
LENGTHS = {
    "pm": (1e-12, "picometer"),
    "Å": (1e-10, "angstrom"),
    "nm": (1e-9, "nanometer"),
    "µm": (1e-6, "micrometer"),
    "mm": (1e-3, "millimeter"),
    "cm": (1e-2, "centimeter"),
    "in": (0.0254, "inch"),
    "m": (1.0, "meter"),
    "km": (1e3, "kilometer"),
}
TIMES = {
    "ps": (1e-12, "picosecond"),
    "ns": (1e-9, "nanosecond"),
    "µs": (1e-6, "microsecond"),
    "ms": (1e-3, "millisecond"),
    "s": (1.0, "second"),
    "min": (60.0, "minute"),
    "h": (3600.0, "hour"),
    "d": (86400.0, "day"),
}
_SYMBOLS = {name: symbol for symbol, (_, name) in (LENGTHS | TIMES).items()} | {
    "micron": "µm",
    "ångström": "Å",
    "å": "Å",  # also the lower case of Unicode's separate angstrom sign
    "sec": "s",
    "msec": "ms",
    "hr": "h",
}


def unit_symbol(unit: str) -> str:
    """The symbol of a unit in any usual spelling. An unknown unit is returned as it is.

    Examples
    --------
    >>> [unit_symbol(unit) for unit in ("um", "microns", "Angstrom", "nanometres", "furlong")]
    ['µm', 'µm', 'Å', 'nm', 'furlong']
    """
    name = unit.lower().removesuffix("s").replace("metre", "meter")
    return _SYMBOLS.get(name) or re.sub("^[uμ](?=[ms]$)", "µ", unit)


def convert_step(step: tuple[float, str], unit: str) -> tuple[float, str]:
    """A size and its unit, in the `unit` given. A step that cannot be converted stays as it is.

    Examples
    --------
    >>> convert_step((2, "minutes"), "s"), convert_step((2, "deg"), "µm")
    ((120.0, 's'), (2, 'deg'))
    """
    units = LENGTHS if unit in LENGTHS else TIMES
    own = units.get(unit_symbol(step[1]))
    return (step[0] * (own[0] / units[unit][0]), unit) if own else step
