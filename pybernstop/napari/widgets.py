"""The three widgets: a form for a task, which runs in the background and reports in words."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

import napari
from magicgui import magicgui, widgets
from qtpy.QtCore import QCoreApplication, QTimer
from qtpy.QtWidgets import QDoubleSpinBox
from tqdm import tqdm

import pybernstop as bs
from pybernstop._progress import GIVEN_BAR
from pybernstop._threads import abandon_when, check_abandoned
from pybernstop.files.tables import Table, write_table
from pybernstop.napari.tasks import Outcome, find_lifetimes, measure_layer, reconstruct_layer

# Tasks run one after another: each uses every core, and warnings are recorded globally.
_WORKER = ThreadPoolExecutor(1)


class Panel(widgets.Container):  # type: ignore[misc]
    """A form for the parameters of a `task`, with its progress, its report and its table."""

    def __init__(self, task: Callable[..., Outcome], viewer: Any):
        self._task = task
        self._viewer = viewer or napari.current_viewer()
        self._cancelled = Event()
        self.form = magicgui(task, call_button=False, counts={"choices": self._list_counts})
        for field in self.form.native.findChildren(QDoubleSpinBox):
            field.setSpecialValueText("not given")  # in place of 0
        self.form.append(widgets.PushButton(name="run", text="Run", gui_only=True))
        super().__init__(
            labels=False,
            widgets=[
                self.form,
                widgets.PushButton(name="cancel", text="Cancel", visible=False),
                widgets.ProgressBar(name="bar", visible=False),
                widgets.TextEdit(name="report"),
                widgets.Table(name="table", visible=False),
                widgets.PushButton(name="save", text="Save table…", visible=False),
            ],
        )
        self.report.read_only = self.table.read_only = True
        self.form.run.clicked.connect(self._start)
        self.save.clicked.connect(self._save)
        self.cancel.clicked.connect(self._cancelled.set)
        QCoreApplication.instance().aboutToQuit.connect(self._cancelled.set)

    def _list_counts(self, _: Any) -> list[Any]:
        """The Image layers, except results, whose noise is not that of counts."""
        return [
            layer
            for layer in self._viewer.layers
            if isinstance(layer, napari.layers.Image) and "reconstructed" not in layer.metadata
        ]

    def _start(self) -> None:
        self._cancelled.clear()
        self._progress = tqdm(file=io.StringIO())
        self._future = _WORKER.submit(self._work, self.form.asdict())
        self._show("Working…", None, busy=True)
        self._poll()

    def _work(self, arguments: dict[str, Any]) -> Outcome:
        """The task's outcome, with any error or warning in its report. This must not use Qt."""
        abandon_when(self._cancelled)
        GIVEN_BAR.set(self._progress)
        with warnings.catch_warnings(record=True, action="always", category=bs.DataWarning) as seen:
            try:
                layers, text, table = self._task(**arguments)
                check_abandoned()
            except CancelledError:
                return [], "Cancelled.", None
            except Exception as error:
                return [], f"Error: {str(error) or type(error).__name__}", None
        return layers, "\n".join([*sorted({f"Warning: {x.message}" for x in seen}), text]), table

    def _poll(self) -> None:
        if self._future.done():
            layers, text, self._table = self._future.result()
            self._show(text, self._table, busy=False)
            for values, properties, _ in layers:
                self._viewer.add_image(values, **properties)
        else:
            # Until the first image is done, a maximum of 0 makes Qt show that work is going on.
            done = self._progress.n
            self.bar.max, self.bar.value = done and self._progress.total, done
            QTimer.singleShot(50, self._poll)

    def _show(self, text: str, table: Table | None, *, busy: bool) -> None:
        self.form.enabled, self.cancel.visible, self.bar.visible = not busy, busy, busy
        self.report.native.setPlainText(text)
        self.table.value = table
        self.table.visible = self.save.visible = bool(table)
        self.table.native.resizeColumnsToContents()

    def _save(self) -> None:
        if path := widgets.show_file_dialog("w", "Save table", "regions.csv", "CSV (*.csv)"):
            try:
                write_table(Path(path), self._table or {})
            except OSError as error:
                self.report.native.append(f"Error: cannot write {path}: {error.strerror}")


def make_reconstruct_panel(viewer: Any = None) -> Panel:
    """The widget for `reconstruct`, in the given or the current viewer."""
    return Panel(reconstruct_layer, viewer)


def make_measure_panel(viewer: Any = None) -> Panel:
    """The widget for `measure`, in the given or the current viewer."""
    return Panel(measure_layer, viewer)


def make_lifetime_panel(viewer: Any = None) -> Panel:
    """The widget for `lifetime`, in the given or the current viewer."""
    return Panel(find_lifetimes, viewer)
