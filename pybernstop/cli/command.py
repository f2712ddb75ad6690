"""What every command does around its work: guard the files, write them, and report."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pybernstop import ConvergenceWarning
from pybernstop._atomic import atomic_write
from pybernstop.cli.parameters import INPUTS, Source
from pybernstop.cli.record import as_json, record_of
from pybernstop.files.writing import check_output, same_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURES = (".png", ".pdf", ".svg")


@dataclass(frozen=True)
class Outcome:
    """What a command found, for programs (`summary`) and for people (`text`), and how to keep it.

    `draw` is given a grid of `panels` (rows, columns) as a flat list of axes.
    """

    summary: dict[str, Any]
    text: str
    save: Callable[[Path], object] | None = None
    draw: Callable[[list[Axes]], object] | None = None
    panels: tuple[int, int] = (1, 1)


class Command(click.Command):
    """A command whose function returns an `Outcome`. It adds --output, --plot and --json.

    Parameters
    ----------
    writes
        The suffixes that the output may have.
    optional
        Whether the output may be left out.
    figure
        If given, the output is a folder, and the plot is always drawn in it under this name.
    """

    def __init__(
        self,
        *args: Any,
        writes: Collection[str] = (),
        optional: bool = False,
        figure: str | None = None,
        **options: Any,
    ):
        super().__init__(*args, **options)
        self.writes, self.figure = writes, figure
        path = click.Path(path_type=Path, readable=False)
        kind, text = ("DIR", "A folder") if figure else ("FILE", f"A file: {', '.join(writes)}")
        own = [
            click.Option(
                ["-o", "--output"], type=path, metavar=kind, required=not optional, help=text + "."
            ),
            click.Option(
                ["--plot"], type=path, metavar="FILE", help="A .png, .pdf or .svg figure."
            ),
            click.Option(["--json"], is_flag=True, help="Print the result as JSON."),
        ]
        self.params = [*own[:1], *self.params, *own[2 if figure else 1 :]]

    def invoke(self, context: click.Context) -> None:
        """Refuse bad paths before the work, and write nothing until all of it is done."""
        settings = dict(context.params)
        output, plot, json = (
            settings.pop("output"),
            settings.pop("plot", None),
            settings.pop("json"),
        )
        if self.figure:
            output.mkdir(parents=True, exist_ok=True)
            plot, output = output / self.figure, None
        record = Path(f"{output or plot}.settings.json") if output or plot else None
        wanted = [(output, self.writes), (plot, FIGURES), (record, [".json"])]
        targets = [(path, suffixes) for path, suffixes in wanted if path]
        inputs = [value.path for value in settings.values() if isinstance(value, Source)]
        context.meta[INPUTS] = inputs
        _guard(targets, inputs)
        outcome, notes = self._work(settings)
        _guard(targets, inputs)  # a file can turn out to continue in others
        summary = {**outcome.summary, "warnings": notes}
        if record:
            # The record replaces an earlier one only once the output has.
            with atomic_write(record) as stream:
                stream.write(record_of(context, inputs, summary))
                if output and outcome.save:
                    outcome.save(output)
        if plot and outcome.draw:
            _save_figure(plot, outcome.draw, *outcome.panels)
        written = f"\nWrote {', '.join(str(path) for path, _ in targets)}" if targets else ""
        click.echo(as_json(summary) if json else f"{outcome.text}{written}\n", nl=False)

    def _work(self, settings: dict[str, Any]) -> tuple[Outcome, list[str]]:
        """Run the command's function. Its warnings are shown at once, and kept for the record."""
        notes: list[str] = []

        def note(message: Warning | str, *_: object) -> None:
            if str(message) not in notes:
                notes.append(str(message))
                say("warning", str(message))

        assert self.callback is not None
        with warnings.catch_warnings():
            for category in UserWarning, ConvergenceWarning:
                warnings.simplefilter("always", category)
            warnings.showwarning = note  # type: ignore[assignment]
            return self.callback(**settings), notes


def say(kind: str, message: str) -> None:
    """Print an error or a warning, on one line."""
    click.echo(f"{kind}: {' '.join(message.splitlines())}", err=True)


def _guard(targets: list[tuple[Path, Collection[str]]], inputs: list[Path]) -> None:
    for path, suffixes in targets:
        check_output(path, suffixes, inputs)
    for (first, _), (second, _) in combinations(targets, 2):
        if same_file(first, second):
            raise ValueError(f"cannot write both {first} and {second}: they are one file")


def _save_figure(path: Path, draw: Callable[[list[Axes]], object], rows: int, columns: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(4.6 * columns, 6), 3.9 * rows), layout="constrained")
    draw(list(figure.subplots(rows, columns, squeeze=False).flat))
    with atomic_write(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=130)
