"""What all commands share: checking the paths, writing the outputs, and printing the result."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pybernstop import ConvergenceWarning
from pybernstop._atomic import atomic_write
from pybernstop._progress import clear_bar, progress_bar
from pybernstop.cli.loading import INPUTS, SETTINGS, Source
from pybernstop.cli.record import as_json, make_record
from pybernstop.files.fits import open_fits
from pybernstop.files.ome_zarr import is_zarr
from pybernstop.files.reading import FORMATS
from pybernstop.files.writing import Output, check_outputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURES = (".png", ".pdf", ".svg")
FAILURES = (ValueError, TypeError, OSError, ImportError, MemoryError)  # what a user can cause
# The key in click's context of an ExitStack. It holds outputs that are written during the work, and
# puts them in place when the others are saved.
STAGED = "pybernstop.staged"


@dataclass(frozen=True)
class Outcome:
    """A command's result, as a `summary` for JSON and as `text` for the terminal.

    `save` writes the output to a path. `draw` makes the plot, on a grid of `panels` (rows, columns)
    that it is given as a flat list of axes.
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
    each
        An argument with ``nargs=-1``. The function is called with each of its files in turn, and
        the output may be a folder.
    """

    def __init__(
        self,
        *args: Any,
        writes: Collection[str] = (),
        optional: bool = False,
        figure: str | None = None,
        each: str | None = None,
        **options: Any,
    ):
        super().__init__(*args, **options)
        self.writes, self.figure, self.each = writes, figure, each
        kind, text = ("DIR", "A folder") if figure else ("FILE", f"A file: {', '.join(writes)}")
        text += ". Or a folder, for any number of inputs." if each else "."
        output = click.Option(["-o", "--output"], metavar=kind, required=not optional, help=text)
        plot = click.Option(
            ["--plot"], type=Path, metavar="FILE", help="A .png, .pdf or .svg figure."
        )
        json = click.Option(["--json"], is_flag=True, help="Print the result as JSON.")
        self.params = [output, *self.params, *([] if figure else [plot]), json]

    def invoke(self, context: click.Context) -> None:
        """Run once, or once for each input if the output is a folder."""
        given_output = context.params["output"]
        settings = {
            **context.params,
            "output": None if given_output is None else Path(given_output),
        }
        if self.each:
            first, *others = settings[self.each]
            as_file = settings["output"].suffix.lower() in self.writes
            slash = given_output.endswith(("/", os.sep)) and not is_zarr(given_output)
            if slash or (not as_file and (others or os.path.isdir(given_output))):
                context.exit(self._run_each(settings, self.each))
            if others:
                raise click.UsageError(f"several inputs need a folder for -o, not {given_output}")
            if not first.path.exists():
                raise click.UsageError(f"there is no file {first.path}")
            settings[self.each] = first
        if self.figure:
            settings["output"].mkdir(parents=True, exist_ok=True)
        summary, text = self._run(settings)
        click.echo(as_json(summary) if settings["json"] else f"{text}\n", nl=False)

    def _run(self, settings: dict[str, Any], label: str = "") -> tuple[dict[str, Any], str]:
        """Refuse bad paths before the work, and write nothing until all of it is done."""
        outputs, inputs = self._list_outputs(settings), _list_inputs(settings)
        check_outputs(outputs.values(), inputs)
        with ExitStack() as staged:
            shared = {INPUTS: inputs, SETTINGS: settings, STAGED: staged}
            click.get_current_context().meta.update(shared)
            outcome, notes = self._call_function(settings, label)
            check_outputs(outputs.values(), inputs)  # reading may have found more input files
            summary = {**outcome.summary, "warnings": notes}
            if not outputs:
                return summary, outcome.text
            paths = {name: path for name, (path, _) in outputs.items()}
            record = make_record(self, settings, inputs, summary)
            # The record replaces an earlier one only once the output has.
            with atomic_write(paths["record"]) as stream:
                stream.write(record)
                if "output" in paths and outcome.save:
                    outcome.save(paths["output"])
                staged.close()
        if "plot" in paths and outcome.draw:
            _save_figure(paths["plot"], outcome.draw, *outcome.panels)
        return summary, f"{outcome.text}\nWrote {', '.join(map(str, paths.values()))}"

    def _run_each(self, settings: dict[str, Any], each: str) -> int:
        """Run on every input, even if some fail, and return the exit status."""
        runs: dict[str, dict[str, Any]] = {}
        for file in settings[each]:
            run = _name_outputs(settings, file) | {each: file}
            # Most disks of Windows and macOS do not tell A.tif from a.tif.
            if (other := runs.setdefault(run["output"].name.casefold(), run)) is not run:
                raise ValueError(f"{other[each]} and {file} would share the output {run['output']}")
        settings["output"].mkdir(parents=True, exist_ok=True)
        check_outputs(
            [target for run in runs.values() for target in self._list_outputs(run).values()],
            {path for run in runs.values() for path in _list_inputs(run)},
        )
        summaries, failed = [], 0
        with progress_bar(True, len(runs), "file") as bar:
            for run in runs.values():
                file = run[each]
                label = f"{file.path}:{file.name}: " if file.name else f"{file.path}: "
                try:
                    summary, text = self._run(run, label)
                except FAILURES as error:
                    summary, failed = {"failure": describe_error(error)}, failed + 1
                    print_message("error", describe_error(error), label)
                else:
                    summary["output"] = str(run["output"])
                    if not settings["json"]:
                        clear_bar()
                        click.echo(label + text)
                summaries.append({"input": str(file), **summary})
                bar.finish()
        done = f"Done: {len(runs) - failed} of {len(runs)}\n"
        click.echo(as_json(summaries) if settings["json"] else done, nl=False)
        return 1 if failed else 0

    def _list_outputs(self, settings: dict[str, Any]) -> dict[str, Output]:
        """The files that a run writes, by the name of their option. The run's record comes last."""
        paths = {name: value for name, value in settings.items() if isinstance(value, Path)}
        if self.figure:
            paths["plot"] = paths.pop("output") / self.figure
        if paths:
            paths["record"] = Path(f"{paths.get('output') or paths['plot']}.settings.json")
        suffixes = {"plot": FIGURES, "table": (".csv",), "record": (".json",)}
        return {name: (path, suffixes.get(name, self.writes)) for name, path in paths.items()}

    def _call_function(self, settings: dict[str, Any], label: str) -> tuple[Outcome, list[str]]:
        """Run the command's function. Its warnings are shown at once, and kept for the record."""
        notes: list[str] = []

        def note(message: Warning | str, *_: object) -> None:
            if str(message) not in notes:
                notes.append(str(message))
                print_message("warning", str(message), label)

        assert self.callback is not None
        own = {name: settings[name] for name in settings.keys() - {"output", "plot", "json"}}
        with warnings.catch_warnings():
            for category in UserWarning, ConvergenceWarning:
                warnings.simplefilter("always", category)
            warnings.showwarning = note  # type: ignore[assignment]
            return self.callback(**own), notes


def print_message(kind: str, message: str, label: str = "") -> None:
    """Print an error or a warning on one line, with the `label` of its file if it lacks that."""
    clear_bar()
    line = " ".join(message.splitlines())
    click.echo(f"{kind}: {'' if label in line else label}{line}", err=True)


def describe_error(error: Exception) -> str:
    """The message of one of the `FAILURES`."""
    return str(error) or "out of memory"


def _list_inputs(settings: dict[str, Any]) -> list[Path]:
    return [value.path for value in settings.values() if isinstance(value, Source)]


def _name_outputs(settings: dict[str, Any], file: Source) -> dict[str, Any]:
    """The settings, with each output named after `file`: a.tif, and a_x.png for --plot x.png."""
    folder, stem, suffix = settings["output"], file.path.stem, ".tif"
    # FITS, OME and Zarr inputs keep their format, as plain TIFF would lose metadata or be too big.
    if FORMATS.get(file.path.suffix.lower()) is open_fits:
        stem, suffix = stem.removesuffix(".fits"), ".fits"
    elif is_zarr(file.path):
        suffix = ".zarr"
    if stem.endswith(".ome"):
        stem, suffix = stem.removesuffix(".ome"), ".ome" + suffix
    if file.name:
        stem += "_" + re.sub(r"[^\w-]+", "_", file.name).strip("_")
    further = {
        name: folder / path.parent / f"{stem}_{path.name}"
        for name, path in settings.items()
        if isinstance(path, Path)
    }
    return settings | further | {"output": folder / (stem + suffix)}


def _save_figure(path: Path, draw: Callable[[list[Axes]], object], rows: int, columns: int) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(4.6 * columns, 6), 3.9 * rows), layout="constrained")
    draw(list(figure.subplots(rows, columns, squeeze=False).flat))
    with atomic_write(path) as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=130)
