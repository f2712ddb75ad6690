"""Rules as versioned JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from pybernstop._atomic import atomic_write
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.table import Table

FORMAT, VERSION = "pybernstop-rule", 1
MAX_BYTES = 2**25

_PLAIN = ("method", "budget", "loss", "background", "detection_cost")
_TIMING = ("check_every", "latency")
_COLUMNS = ("counts", "trials", "probability")


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Save the fields of a rule, one to a line."""
    table, prior = fields["table"], fields["prior"]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "prior": None if prior is None else [prior.alpha, prior.beta],
        **{name: fields[name] for name in _PLAIN},
        **{name: getattr(table, name) for name in _TIMING},
        **{name: getattr(table, name).tolist() for name in _COLUMNS},
    }
    lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in document.items())
    if len(lines) + 5 > MAX_BYTES:
        raise ValueError(f"this rule is larger than the limit of {MAX_BYTES:,} bytes for a file")
    with atomic_write(path) as stream:
        stream.write(f"{{\n{lines}\n}}\n".encode())


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a saved rule. The table and the prior are checked; `Rule` checks the rest."""
    with open(path, "rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
    document = json.loads(content)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if document.get("version") != VERSION:
        raise ValueError(f"its version is {document.get('version')!r}, and only {VERSION} is known")
    expected = {"format", "version", "prior", *_PLAIN, *_TIMING, *_COLUMNS}
    if odd := sorted(expected ^ document.keys()):
        raise ValueError(
            f"the field {odd[0]!r} is {'missing' if odd[0] in expected else 'unknown'}"
        )
    prior = document["prior"]
    if prior is not None and not (isinstance(prior, list) and len(prior) == 2):
        raise ValueError("prior must be null or [alpha, beta]")
    for name in _COLUMNS:
        column = document[name]
        if not isinstance(column, list) or not set(map(type, column)) <= {int, float}:
            raise ValueError(f"{name} must be a list of numbers")
    return {
        "table": Table.from_user_input(*(document[name] for name in _COLUMNS + _TIMING)),
        "prior": None if prior is None else Beta(*prior),
        **{name: document[name] for name in _PLAIN},
    }
