"""The command line, as ``python -m pybernstop``."""

from pybernstop.cli import main

if __name__ == "__main__":
    main(prog_name="pybernstop")
