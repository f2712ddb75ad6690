"""The record of a run: enough to repeat it, and to know that its inputs are the same."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from pybernstop import __version__
from pybernstop._json import plain
from pybernstop.cli.loading import Source


def make_record(
    command: click.Command,
    settings: Mapping[str, Any],
    inputs: Iterable[Path],
    result: Mapping[str, Any],
) -> bytes:
    """The versions, the inputs' checksums, every setting and the `result`, as JSON."""
    from importlib.metadata import version

    settings = {name: _make_absolute(value) for name, value in settings.items()}
    record = {
        "version": __version__,
        "libraries": {name: version(name) for name in ("numpy", "scipy")},
        "command": command.name,
        "settings": settings,
        "arguments": _list_arguments(command, settings),
        "sha256": {
            str(path): _compute_checksum(path) for path in sorted(set(map(Path.resolve, inputs)))
        },
        "result": result,
    }
    return as_json(record).encode()


def as_json(document: object) -> str:
    """Strict JSON, which has no infinity or NaN: they become "inf" and null."""
    return json.dumps(plain(document), indent=2, allow_nan=False) + "\n"


def _compute_checksum(path: Path) -> str:
    """The SHA-256 of a file or, of a folder, of the list that sha256sum gives for its files."""
    from hashlib import file_digest, sha256

    if path.is_dir():
        names = sorted(f.relative_to(path).as_posix() for f in path.rglob("*") if f.is_file())
        lines = (f"{_compute_checksum(path / name)}  {name}\n" for name in names)
        return sha256(os.fsencode("".join(lines))).hexdigest()
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()


def _make_absolute(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value.absolute())
    return str(value) if isinstance(value, Source) else value


def _list_arguments(command: click.Command, settings: Mapping[str, Any]) -> list[str]:
    """A command line with every setting, so that it repeats the run even if defaults change."""
    words = [str(command.name)]
    for parameter in command.params:
        value = plain(settings[str(parameter.name)])
        if value is None:
            continue
        if isinstance(value, bool):
            words += parameter.opts[-1:] if value else parameter.secondary_opts
            continue
        texts = [str(item) for item in (value if isinstance(value, list) else [value])]
        words += parameter.opts[-1:] if isinstance(parameter, click.Option) else []
        words += texts if parameter.nargs > 1 else [",".join(texts)]
    return words
