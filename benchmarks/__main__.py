"""Time sparsegate beside its peers and this machine's ceilings. Run nothing else meanwhile."""

import argparse

from benchmarks import (
    backend,
    ceilings,
    edges,
    gpu,
    inspection,
    layer,
    op,
    parallel,
    pretrained,
    pruning,
    sharing,
    sizing,
    startup,
    training,
)

SUITES = {
    "op": op,
    "layer": layer,
    "edges": edges,
    "training": training,
    "parallel": parallel,
    "startup": startup,
    "backend": backend,
    "pretrained": pretrained,
    "pruning": pruning,
    "inspection": inspection,
    "sharing": sharing,
    "sizing": sizing,
    "gpu": gpu,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="suite", required=True)
    for name, suite in SUITES.items():
        suite.add_options(commands.add_parser(name, help=suite.__doc__, description=suite.__doc__))
    options = parser.parse_args()
    print(ceilings.describe(), end="\n\n")
    SUITES[options.suite].run(options)
