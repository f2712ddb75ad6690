"""The command line: each command reads files, calls the library once and writes what it gives."""

from __future__ import annotations

import io
import sys
from typing import Any, NoReturn

import click

from pybernstop import __version__
from pybernstop.cli import (
    acquiring,
    demo,
    diagnosing,
    measuring,
    planning,
    reconstructing,
    rules,
    timing,
)
from pybernstop.cli.command import FAILURES, describe_error, print_message


class _Group(click.Group):
    """Ends every failure that a user can cause with one line and a non-zero exit."""

    def main(self, *args: Any, **options: Any) -> NoReturn:
        # On Windows, redirected output has a code page that lacks most characters of file names.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            status = super().main(*args, **{**options, "standalone_mode": False})
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            status = error.exit_code
        except click.ClickException as error:
            print_message("error", error.format_message())
            status = error.exit_code
        except click.Abort:
            print_message("error", "interrupted")
            status = 130
        except FAILURES as error:
            print_message("error", describe_error(error))
            status = 1
        sys.exit(status)


@click.group(
    cls=_Group,
    commands=[
        demo.demo,
        rules.design,
        rules.export,
        planning.plan,
        acquiring.simulate,
        acquiring.simulate_counts,
        acquiring.replay,
        diagnosing.diagnose,
        reconstructing.reconstruct,
        measuring.measure,
        timing.lifetime,
        timing.depth,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="pybernstop")
def main() -> None:
    """Adaptive acquisition and reconstruction for imaging with very few photons.

    Inputs are TIFF, PNG, .npy, .npz, text, MATLAB, HDF5, FITS, PTU, SDT, LIF or LSM files, or
    OME-Zarr folders. FILE:NAME picks one of several arrays. Beside each output,
    OUTPUT.settings.json records how to repeat the run.

    \b
    Examples:
      pybernstop demo -o demo
      pybernstop reconstruct scan.ptu -o image.tif --plot image.png
      pybernstop plan pilot.npz --plot plan.png
      pybernstop design --pilot pilot.npz --budget 200 -o rule.json
    """
