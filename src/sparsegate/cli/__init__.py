"""The command line: arguments and display. Commands import torch when they run, so that `--help` answers at once."""

import sys

from sparsegate.cli.commands import app


def main() -> None:
    """Run a command. A fault in its input or its surroundings ends in one message and exit status 1."""
    try:
        app(prog_name="sparsegate")
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        from sparsegate.cli.display import printable

        sys.exit(f"Error: {printable(str(error) or type(error).__name__)}")
