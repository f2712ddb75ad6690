"""Rules in whole numbers, for instruments: a CSV table and a C header."""

from __future__ import annotations

import os
import re
import textwrap
from pathlib import Path
from string import Template

import numpy as np

from pybernstop._atomic import atomic_write
from pybernstop._checks import Floats, Integers
from pybernstop.stopping.table import Table

# A level is the probability of going on, times this. It is compared with a 31-bit random number.
ALWAYS = 2**31
_TEST_VECTORS = 32

_HEADER = Template("""\
/* A stopping rule exported by pybernstop. C99 or C++, with no other dependency.
 * $description
 *
 * Timing. A decision falls before the first pulse and after every ${NAME}_CHECK_EVERY
 * pulses, and sees all the pulses so far. It goes on if draw < level, where draw is a fresh
 * uniform 31-bit number. $draws
 * A decision to stop is final. ${NAME}_LATENCY more pulses follow it and are counted.
 *
 *     ${name}_pixel pixel;
 *     int more = ${name}_start(&pixel, draw());
 *     while (more) more = ${name}_record(&pixel, fire_one_pulse(), draw());
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stdint.h>

#define ${NAME}_CHECK_EVERY ${check_every}u
#define ${NAME}_LATENCY ${latency}u
#define ${NAME}_MAX_TRIALS ${max_trials}u
#define ${NAME}_LAST_ROW ${last_row}u /* serves every larger count */
#define ${NAME}_ALWAYS ${always}u
#define ${NAME}_RANDOMIZED $randomized

/* Bits for a pixel's trials and counts, for a row number, for an entry number and for a draw. */
#define ${NAME}_TRIAL_BITS $trial_bits
#define ${NAME}_ROW_BITS $row_bits
#define ${NAME}_ENTRY_BITS $entry_bits
#define ${NAME}_DRAW_BITS 31

typedef $trial_type ${name}_count;

/* Row k owns the entries from row_start[k] up to row_start[k + 1]. Each gives the level in force
 * from its trial until the next entry's. */
static const $entry_type ${name}_row_start[] = {
$row_starts
};
static const ${name}_count ${name}_from_trial[] = {
$trials
};
static const uint32_t ${name}_levels[] = {
$levels
};

/* The level of a decision: 0 stops, and ${NAME}_ALWAYS goes on. */
static inline uint32_t ${name}_level(${name}_count counts, ${name}_count trials)
{
    uint32_t row = (uint32_t)${NAME}_LAST_ROW, entry;
    if (counts < row) row = (uint32_t)counts;
    entry = ${name}_row_start[row + 1] - 1u;
    while (${name}_from_trial[entry] > trials) entry--;
    return ${name}_levels[entry];
}

typedef struct {
    ${name}_count counts, trials, last_trial;
    uint8_t stopping;
} ${name}_pixel;

static inline int ${name}_decide(${name}_pixel *pixel, uint32_t draw)
{
    if (!pixel->stopping && pixel->trials % ${NAME}_CHECK_EVERY == 0
        && (draw & (${NAME}_ALWAYS - 1u)) >= ${name}_level(pixel->counts, pixel->trials)) {
        pixel->stopping = 1;
        pixel->last_trial = (${name}_count)(pixel->trials + ${NAME}_LATENCY);
    }
    return !pixel->stopping || pixel->trials < pixel->last_trial;
}

/* Begin a pixel. Returns whether to fire a pulse. */
static inline int ${name}_start(${name}_pixel *pixel, uint32_t draw)
{
    pixel->counts = pixel->trials = pixel->last_trial = 0;
    pixel->stopping = 0;
    return ${name}_decide(pixel, draw);
}

/* Record one pulse. Returns whether to fire another. */
static inline int ${name}_record(${name}_pixel *pixel, int detected, uint32_t draw)
{
    if (detected) pixel->counts++;
    pixel->trials++;
    return ${name}_decide(pixel, draw);
}

/* Test vectors from both sides of the boundaries: counts, trials and level. */
#define ${NAME}_TEST_VECTORS $vector_count
static const uint64_t ${name}_test_vectors[][3] = {
$vectors
};

/* Returns the number of test vectors that fail. */
static inline int ${name}_self_test(void)
{
    int i, failures = 0;
    for (i = 0; i < ${NAME}_TEST_VECTORS; i++) {
        const uint64_t *vector = ${name}_test_vectors[i];
        failures += ${name}_level((${name}_count)vector[0], (${name}_count)vector[1]) != vector[2];
    }
    return failures;
}

#endif
""")


def write(path: str | os.PathLike[str], table: Table, description: str) -> None:
    """Export a table in the format that the suffix of `path` names."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".h"):
        raise ValueError(f"cannot export to {path}: the name must end in .csv or .h")
    text = (
        _format_csv(table)
        if suffix == ".csv"
        else _format_header(table, Path(path).stem, description)
    )
    with atomic_write(path) as stream:
        stream.write(text.encode())


def _scale_to_levels(probability: Floats) -> Integers:
    """Probabilities times `ALWAYS`. Only 0 and 1 are rounded to 0 and to `ALWAYS`."""
    levels = np.clip(np.rint(probability * ALWAYS), probability > 0, ALWAYS - (probability < 1))
    return np.asarray(levels, dtype=np.int64)


def _format_csv(table: Table) -> str:
    entries = zip(table.counts, table.trials, _scale_to_levels(table.probability), strict=True)
    lines = (f"{k},{m},{level},{table.check_every},{table.latency}\n" for k, m, level in entries)
    return "counts,from_trial,level,check_every,latency\n" + "".join(lines)


def _format_header(table: Table, stem: str, description: str) -> str:
    name = "_".join(["bs", *re.findall("[a-z0-9]+", stem.lower())])
    max_trials = table.last_decision + table.latency
    random = table.probability % 1 > 0
    vectors = _choose_test_vectors(table, np.flatnonzero(random))
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        description=description,
        draws="Draws matter at few nodes." if random.any() else "This rule ignores it: pass 0.",
        randomized=int(random.any()),
        always=ALWAYS,
        check_every=table.check_every,
        latency=table.latency,
        max_trials=max_trials,
        last_row=table.last_row,
        trial_bits=max(max_trials.bit_length(), 1),
        row_bits=max(table.last_row.bit_length(), 1),
        entry_bits=table.counts.size.bit_length(),
        trial_type=_choose_unsigned_type(max_trials),
        entry_type=_choose_unsigned_type(table.counts.size),
        row_starts=_format_array(table.row_starts),
        trials=_format_array(table.trials),
        levels=_format_array(_scale_to_levels(table.probability)),
        vector_count=len(vectors),
        vectors="\n".join(f"    {{{k}u, {m}u, {level}u}}," for k, m, level in vectors),
    )


def _choose_test_vectors(table: Table, randomised: Integers) -> Integers:
    """The nodes at and just before evenly spaced change points, and before randomised ones."""
    spread = np.linspace(0, table.counts.size - 1, _TEST_VECTORS).astype(np.int64)
    entries = np.concatenate([spread, randomised[:_TEST_VECTORS]])
    k = np.tile(np.minimum(table.counts[entries], table.last_decision), 2)
    m = np.maximum(np.append(table.trials[entries], table.trials[entries] - table.check_every), 0)
    return np.unique(np.column_stack([k, m, _scale_to_levels(table.lookup(k, m))]), axis=0)


def _choose_unsigned_type(largest: int) -> str:
    return next(f"uint{bits}_t" for bits in (8, 16, 32, 64) if largest < 2**bits)


def _format_array(values: Integers) -> str:
    text = ", ".join(f"{value}u" for value in values)
    return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ")
