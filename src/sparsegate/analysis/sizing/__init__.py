"""What a model will cost, from its config alone.

From the bottom up:

    reading     from a config to an `Outline`, which is a model as sizes
    hardware    the table of devices; `measuring` and `ceilings` describe this machine
    serving     the time of a step
    report      `size`, which gathers them, and adds the costs of training
"""

from sparsegate.analysis.sizing.hardware import HARDWARE, Hardware
from sparsegate.analysis.sizing.report import Size, size

__all__ = ["HARDWARE", "Hardware", "Size", "size"]
