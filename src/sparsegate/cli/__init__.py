"""The command line: arguments and display. Commands import torch when they run, so that `--help` answers at once."""

import sys

from sparsegate.cli.commands import app


def main() -> None:
    """Run a command. A fault in its input or its surroundings ends in one message and exit status 1."""
    try:
        app(prog_name="sparsegate")
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        _fail(str(error) or type(error).__name__)
    except RuntimeError as error:
        if "to allocate" not in str(error):  # torch has no one type for this, but these words are in each message
            raise
        _fail(f"Out of memory; choose a smaller model, context or micro_batch_size. {error}")


def _fail(message: str) -> None:
    from sparsegate.cli.display import printable

    sys.exit(f"Error: {printable(message)}")
