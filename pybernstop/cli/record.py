"""The record of a run: enough to repeat it, and to know that its inputs are the same."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from pybernstop import __version__
from pybernstop.cli.parameters import Source


def record_of(context: click.Context, inputs: Iterable[Path], result: Mapping[str, Any]) -> bytes:
    """The versions, the inputs' checksums, every setting and the `result`, as JSON."""
    from hashlib import file_digest
    from importlib.metadata import version

    def checksum(path: Path) -> str:
        with path.open("rb") as stream:
            return file_digest(stream, "sha256").hexdigest()

    record = {
        "version": __version__,
        "libraries": {name: version(name) for name in ("numpy", "scipy")},
        "command": context.command.name,
        "settings": context.params,
        "arguments": _arguments(context),
        "sha256": {str(path): checksum(path) for path in sorted(set(map(Path.resolve, inputs)))},
        "result": result,
    }
    return as_json(record).encode()


def as_json(document: Mapping[str, Any]) -> str:
    """Strict JSON, which has no infinity or NaN: they become "inf" and null."""
    return json.dumps(_plain(document), indent=2, allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, Path):
        return str(value.absolute())
    return str(value) if isinstance(value, Source) else value


def _arguments(context: click.Context) -> list[str]:
    """A command line that spells out every setting, so that it outlives a change of default."""
    words = [str(context.command.name)]
    for parameter in context.command.params:
        value = _plain(context.params[str(parameter.name)])
        if value is None:
            continue
        if isinstance(value, bool):
            words += parameter.opts[-1:] if value else parameter.secondary_opts
            continue
        texts = [str(item) for item in (value if isinstance(value, list) else [value])]
        words += parameter.opts[-1:] if isinstance(parameter, click.Option) else []
        words += texts if parameter.nargs > 1 else [",".join(texts)]
    return words
