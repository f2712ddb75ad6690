"""Sparse matrices, which are read only as the operator of a forward model."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from pybernstop._checks import check_size


def read_sparse(path: Path, name: str | None = None) -> Any:
    """The sparse matrix in a file of SciPy, Matrix Market or MATLAB before v7.3; else None."""
    from scipy import io, sparse

    suffix = path.suffix.lower()
    matrix: Any = None
    try:
        if suffix == ".mtx":
            matrix = io.mmread(path, spmatrix=False)
        elif suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                matrix = sparse.load_npz(path) if "format.npy" in archive.namelist() else None
        elif suffix == ".mat" and io.matlab.matfile_version(path)[0] < 2:
            kinds = {key: kind for key, _, kind in io.whosmat(path) if name in (None, key)}
            if list(kinds.values()) == ["sparse"]:
                (only,) = kinds
                matrix = io.loadmat(path, variable_names=[only], spmatrix=False)[only]
        if matrix is None:
            return None
        check_size(path.name, (max(matrix.shape),))
        if hasattr(matrix, "check_format"):  # SciPy would follow an index out of the matrix
            matrix.check_format()
    except Exception as error:  # each reader fails in its own way on a damaged file
        raise ValueError(f"cannot read {path}: {error}") from error
    return matrix
