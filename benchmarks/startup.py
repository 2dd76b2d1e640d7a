"""The time that compiling or loading kernels adds before the first step of training, in a new process."""

import os
import subprocess
import sys
import tempfile

from benchmarks.timing import table

# The first step less the second, plus the import of Numba and the kernels.
PROGRAM = """
import time, torch
from sparsegate.models import Decoder
from sparsegate.training import Batch, Settings, TrainStep
step = TrainStep(Decoder(Settings.of({}).decoder_config(2048, 128)))
ids, marks = torch.randint(2048, (16, 128)), [time.perf_counter()]
for _ in range(2):
    step([Batch(ids, ids)], 1e-3)
    marks.append(time.perf_counter())
print(2 * marks[1] - marks[0] - marks[2])
"""


def run(options):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        rows = (
            [when, f"{float(subprocess.check_output([sys.executable, '-c', PROGRAM], env=environment)):.1f}"]
            for when in ("The first time", "Afterwards")
        )
        table(["", "Seconds"], rows)


def add_options(parser):
    """There are none."""
