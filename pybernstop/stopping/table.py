"""The compact form of a stopping rule: the points in each row at which its decision changes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pybernstop._checks import Floats, Integers, as_counts, as_probabilities, as_whole, require
from pybernstop._kernels import trellis

MAX_TRIALS = 2**40
MAX_ENTRIES = 2**20
MAX_LATENCY = 2**12
MAX_DEPTH = 2**24  # of a trellis that is swept column by column
MAX_WORK = 2**34  # nodes visited in one sweep
MAX_STOPPING_NODES = 2**22

_RECORD = np.dtype("i8,i8,f8")
_ROW_SHIFT = 42  # a node's key is counts << _ROW_SHIFT | trials


class StoppingNodes(NamedTuple):
    """Where a pixel can end, latency included, sorted by trials and then by counts.

    `fraction` is the share of the C(trials, counts) sequences that end there, so a node's
    probability is `fraction` times the binomial one.
    """

    counts: Integers
    trials: Integers
    fraction: Floats


def unpack_nodes(records: bytes) -> tuple[Integers, Integers, Floats]:
    """The columns of the node list that a kernel returns."""
    nodes = np.frombuffer(records, dtype=_RECORD)
    return nodes["f0"].copy(), nodes["f1"].copy(), nodes["f2"].copy()


@dataclass(frozen=True, eq=False)
class Table:
    """Change points: from `trials` on, the row of `counts` continues with `probability`.

    The read-only columns are sorted by counts and then by trials. Every row starts at trial 0 and
    ends with probability 0, and the last row also applies to every larger count. Decisions fall on
    multiples of `check_every`, and `latency` more trials follow a decision to stop.
    """

    counts: Integers
    trials: Integers
    probability: Floats
    check_every: int = 1
    latency: int = 0

    def __post_init__(self) -> None:
        for column in self._columns:
            column.flags.writeable = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (*self._columns, self.check_every, self.latency)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @classmethod
    def from_user_input(
        cls,
        counts: ArrayLike,
        trials: ArrayLike,
        probability: ArrayLike,
        check_every: int = 1,
        latency: int = 0,
    ) -> Table:
        """A table from the change points of a user or a file, which are checked first."""
        check_every, latency = as_timing(check_every, latency)
        k, m = as_counts("counts", counts), as_counts("trials", trials)
        q = as_probabilities("probability", probability)
        if not (k.shape == m.shape == q.shape == (k.size,) and k.size <= MAX_ENTRIES):
            raise ValueError(f"a table has three flat columns of one length, up to {MAX_ENTRIES:,}")
        require("trials", m, m <= MAX_TRIALS, "at most 2**40")
        require("trials", m, m % check_every == 0, "multiples of check_every")
        step = np.diff(k, prepend=-1)
        require("counts", k, (step == 0) | (step == 1), "in order from 0, with no row left out")
        in_order = np.where(step == 1, m == 0, np.diff(m, prepend=0) > 0)
        require("trials", m, in_order, "rising from 0 in each row")
        ends = np.append(step[1:] == 1, True)
        require("probability", q, ~ends | (q == 0), "0 at the end of a row, or the rule is endless")
        # Tables are compared by their bytes, so −0 must become 0.
        return cls.from_change_points(k, m, abs(q), check_every, latency)

    @classmethod
    def from_change_points(
        cls, k: Integers, m: Integers, q: Floats, check_every: int = 1, latency: int = 0
    ) -> Table:
        """A table from valid change points in any order, without the redundant ones."""
        order = np.argsort(k << _ROW_SHIFT | m, kind="stable")
        k, m, q = k[order], m[order], q[order]
        changes = m == 0
        changes[1:] |= q[1:] != q[:-1]
        k, m, q = k[changes], m[changes], q[changes]
        n = k.size - np.searchsorted(k, k[-1])  # entries in the last row
        unlike_row_below = (m[n:] != m[:-n]) | (q[n:] != q[:-n]) | (k[n:] != k[:-n] + 1)
        size = np.searchsorted(k, k[n:][unlike_row_below].max(initial=0), side="right")
        return cls(k[:size], m[:size], q[:size], check_every, latency)

    @classmethod
    def fixed(cls, decision: float, check_every: int = 1, latency: int = 0) -> Table:
        """Stop at trial `decision` on average, choosing between the two nearest checks."""
        checks, rest = divmod(decision / check_every, 1)
        m = np.array([0, checks, checks + 1], dtype=np.int64) * check_every
        q = np.array([1.0, rest, 0.0])
        used = slice(0 if checks else 1, None)
        return cls.from_change_points(
            np.zeros_like(m[used]), m[used], q[used], check_every, latency
        )

    @property
    def last_row(self) -> int:
        return int(self.counts[-1])

    @cached_property
    def last_decision(self) -> int:
        """The trial by which every pixel has decided to stop."""
        return int(self.trials.max())

    @cached_property
    def row_starts(self) -> Integers:
        """Row k has the entries from ``row_starts[k]`` up to ``row_starts[k + 1]``."""
        return np.searchsorted(self.counts, np.arange(self.last_row + 2)).astype(np.int64)

    @cached_property
    def boundary(self) -> Integers:
        """The trial at which each row first stops, or −1 where that stop is randomised."""
        first = self.row_starts[:-1] + (self.probability[self.row_starts[:-1]] == 1)
        return np.where(self.probability[first] == 0, self.trials[first], -1)

    def lookup(self, counts: Integers, trials: Integers) -> Floats:
        """The entry in force at each node, whether or not a decision falls there."""
        keys = np.minimum(counts, self.last_row) << _ROW_SHIFT | np.minimum(trials, MAX_TRIALS)
        return np.asarray(self.probability[np.searchsorted(self._keys, keys, side="right") - 1])

    def merge_change_points(self, other: Table) -> tuple[Integers, Integers]:
        """The sorted counts and trials at which either table changes, over the rows of both."""
        rows = max(self.last_row, other.last_row)
        keys = [self._keys, other._keys]
        for table in (self, other):
            repeats = np.arange(table.last_row + 1, rows + 1)[:, None] << _ROW_SHIFT
            keys.append((repeats | table.trials[table.counts == table.last_row]).ravel())
        merged = np.sort(np.concatenate(keys))
        merged = merged[np.diff(merged, prepend=-1) > 0]
        return merged >> _ROW_SHIFT, merged & (2**_ROW_SHIFT - 1)

    def stopping_nodes(self, top_row: int = MAX_DEPTH) -> StoppingNodes:
        """Where pixels end, leaving out those that have more than `top_row` counts by then."""
        records = None
        if self.last_decision <= MAX_DEPTH:
            order = np.argsort(self.trials[self.counts <= top_row], kind="stable")
            k, m, q = self.counts[order], self.trials[order], self.probability[order]
            timing = self.check_every, self.latency
            records = trellis.find_stopping_nodes(
                k, m, q, min(self.last_row, top_row), *timing, top_row, MAX_STOPPING_NODES, MAX_WORK
            )
        if records is None:
            raise ValueError(
                f"a rule that runs to {self.last_decision:,} trials is too large to evaluate "
                f"exactly: the limits are {MAX_DEPTH:,} trials, {MAX_STOPPING_NODES:,} stopping "
                f"nodes and {MAX_WORK:,} nodes in all"
            )
        return StoppingNodes(*unpack_nodes(records))

    @property
    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.counts, self.trials, self.probability

    @property
    def _identity(self) -> tuple[object, ...]:
        return *(column.tobytes() for column in self._columns), self.check_every, self.latency

    @cached_property
    def _keys(self) -> Integers:
        return self.counts << _ROW_SHIFT | self.trials


def as_timing(check_every: object, latency: object) -> tuple[int, int]:
    """Checked values of the two options that say when decisions fall and take effect."""
    return (
        as_whole("check_every", check_every, least=1, most=MAX_DEPTH),
        as_whole("latency", latency, most=MAX_LATENCY),
    )
