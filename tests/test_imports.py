"""Importing sparsegate leaves the rest of the process as it was."""

import importlib
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import warnings

import pytest

OTHERS = ("torch", "transformers", "peft", "accelerate")


def global_state():
    import numpy
    import torch
    import transformers
    from transformers.integrations.moe import ExpertsInterface

    modules = torch.nn.modules.module
    state = {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "threads": (threading.active_count(), torch.get_num_threads()),
        "interpreter": (sys.excepthook, list(sys.meta_path), list(sys.path), sys.getrecursionlimit()),
        "generators": (torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist()),
        "torch's modes": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "module hooks": [len(table) for name, table in vars(modules).items() if name.startswith("_global_") and table],
        "attention functions": list(transformers.AttentionInterface()),
        "mask functions": list(transformers.AttentionMaskInterface()),
        "experts functions": list(ExpertsInterface()),
    }
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in OTHERS:
            for attribute, value in list(vars(module).items()):
                is_own_class = issubclass(type(value), type) and vars(value).get("__module__") == name
                members = vars(value).items() if is_own_class else ()
                for path, each in [(attribute, value), *((f"{attribute}.{key}", each) for key, each in members)]:
                    if type(each) is type(global_state):
                        state[f"{name}.{path}"] = each
    return state


def changes():
    """What our modules change, once the libraries that they stand on have made their own changes."""
    import accelerate  # noqa: F401
    import peft  # noqa: F401
    import torch.utils.flop_counter  # noqa: F401
    import transformers.trainer  # noqa: F401

    before = global_state()
    for module in pkgutil.walk_packages(importlib.import_module("sparsegate").__path__, "sparsegate."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    after = global_state()
    return sorted(name for name in before if before[name] != after.get(name))


def test_importing_changes_nothing_but_the_backend_and_the_check_of_its_name():
    pytest.importorskip("peft")
    output = subprocess.check_output([sys.executable, "-P", __file__], text=True)
    assert json.loads(output) == [
        "experts functions",
        "transformers.modeling_utils.PreTrainedModel.get_correct_experts_implementation",
    ]


if __name__ == "__main__":
    print(json.dumps(changes()))
