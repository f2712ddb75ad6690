"""Writing a file or a folder so that it appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a scratch file that replaces `path`, with its permissions, only if the block finishes.

    An ``OSError`` keeps its type and number, and names `path` and the cause.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    scratch = target.with_name(f".{os.urandom(6).hex()}.part")
    try:
        with scratch.open("w+b") as stream:
            if target.exists():
                shutil.copymode(target, scratch)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        scratch.replace(target)
    except OSError as error:
        if isinstance(error.__cause__, OSError):  # a write within this one has named its file
            raise
        # NumPy reports a short write without the system's reason.
        cause = error.strerror or f"{error}; the disk may be full, or the file past a size limit"
        failure = type(error)(f"cannot write {path}: {cause}")
        failure.errno = error.errno
        raise failure from error
    finally:
        if scratch.exists():
            scratch.chmod(0o600)  # Windows does not delete a read-only file
            scratch.unlink()


@contextmanager
def atomic_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Make a scratch folder that replaces `path`, with its permissions, if the block finishes.

    A folder cannot be replaced in one step. So the earlier one is renamed first, and deleted only
    once the new one is in place. The scratch folder is not hidden, because it can be large.
    """
    target, mark = Path(path).resolve(), os.urandom(3).hex()
    scratch, earlier = (Path(f"{target}.{mark}.{state}") for state in ("part", "earlier"))
    scratch.mkdir()
    try:
        yield scratch
        if target.exists():
            shutil.copymode(target, scratch)
            target.rename(earlier)
        scratch.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        for folder in scratch, earlier:
            shutil.rmtree(folder, ignore_errors=True)
