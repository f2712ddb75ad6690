"""Computing a lazy reconstruction into its outputs, on this computer or on a Dask cluster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

import click
import numpy as np

import pybernstop as bs
from pybernstop._checks import check_size
from pybernstop._extras import import_extra
from pybernstop._progress import progress_bar
from pybernstop.cli.command import STAGED
from pybernstop.files.ome_zarr import is_zarr, stage_zarr


def compute_into(
    result: bs.Reconstruction,
    paths: Mapping[str, Path],
    calibration: bs.Calibration,
    scheduler: str | None,
    workers: int | None,
) -> bs.Reconstruction:
    """Compute a lazy result in one pass, and give it without the maps that went into Zarr folders.

    `paths` gives the output for "image" and for "error". A Zarr folder is written chunk by chunk
    under another name, and `Command` moves it into place at the end of the run.
    """
    staged = click.get_current_context().meta[STAGED]
    maps: dict[str, Any] = {"error": None, "ignored": result.ignored.sum()}
    for name, path in paths.items():
        maps[name] = getattr(result, name)
        if is_zarr(path):
            writer = stage_zarr(path, maps[name].astype(np.float32), calibration)
            maps[name] = staged.enter_context(writer)
        else:
            check_size(f"{path}, unlike a .zarr, is made in memory; the result", maps[name].shape)
    lazy = replace(result, **maps)
    done = _compute_on_cluster(lazy, scheduler) if scheduler else _compute_here(lazy, workers)
    # The summary needs only the number of ignored pixels, and this view takes no memory.
    return replace(done, ignored=np.broadcast_to(True, int(done.ignored)))


def _compute_here(result: bs.Reconstruction, workers: int | None) -> bs.Reconstruction:
    from dask import config
    from dask.callbacks import Callback

    def open_bar(_: object, state: dict[str, Any]) -> None:
        tasks = len(state["ready"]) + len(state["waiting"])
        bar = stack.enter_context(progress_bar(True, tasks, "task"))
        finish.append(bar.finish)

    finish: list[Callable[[], None]] = []  # the number of tasks is known only once Dask has started
    progress = Callback(start_state=open_bar, posttask=lambda *_: finish[-1]())
    with ExitStack() as stack, progress, config.set(num_workers=workers):
        return result.compute()


def _compute_on_cluster(result: bs.Reconstruction, address: str) -> bs.Reconstruction:
    distributed = import_extra("distributed", "dask", "--scheduler")
    image = cast(Any, result.image)
    topic = f"pybernstop-{uuid4()}"

    def report(chunk: Any) -> Any:
        distributed.get_worker().log_event(topic, "done")
        return chunk

    with (
        distributed.Client(address) as client,
        progress_bar(True, image.npartitions, "tile") as bar,
    ):
        client.subscribe_topic(topic, lambda _: bar.finish())
        try:
            return replace(result, image=image.map_blocks(report, meta=image)).compute()
        except KeyboardInterrupt:
            logging.getLogger("asyncio").disabled = True  # it would log every pending task
            raise
        except (distributed.KilledWorker, distributed.CancelledError) as error:
            raise OSError(f"the cluster at {address} did not finish: {error}") from error
