"""What can be checked of Apple silicon elsewhere. MPS takes the torch backend, so its operators are traced on that."""

import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode

import sparsegate as sg
from sparsegate.kernels import backends
from sparsegate.layers.presets import PRESETS
from sparsegate.models import Decoder
from sparsegate.models.running import choose_device
from sparsegate.training import Batch, Settings, TrainStep

STORED = Path(__file__).parents[1] / "training" / "stored_by_0_2_0"
SMALL = {"d_model": 16, "num_layers": 1, "num_heads": 2, "d_ff": 36}


def test_auto_takes_the_processor_and_the_gpu_is_there_by_name(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert (choose_device("auto").type, choose_device("mps").type) == ("cpu", "mps")


@pytest.fixture(scope="module")
def lacking():
    """The operators for which torch's own table has kernels, but none that serves MPS."""
    yaml = pytest.importorskip("yaml")
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(text, yaml.CSafeLoader)}

    def keys(entry):
        return [*entry.get("dispatch", ()), *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ())]

    found = {name for name, each in entries.items() if not re.search(r"^$|\bMPS\b|Composite", " ".join(keys(each)))}
    assert "_add_relu.Tensor" in found  # it has a kernel for the CPU alone
    return {name for name in found if "for_cpu" not in name}  # torch itself picks another for MPS


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "sparsegate":
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        self.names.add(operator.name().removeprefix("aten::"))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [*PRESETS, "dense", "lora-int4-unfinished"])
def test_training_and_generation_use_no_operator_that_mps_lacks(kind, lacking, monkeypatch):
    monkeypatch.setattr(backends, "_why_not_cpu", lambda device, dtype: "cannot read tensors on mps")
    monkeypatch.setattr("sparsegate.functional.operators.graph_runner", lambda *_: None)
    if (STORED / kind).exists():
        model = sg.load(STORED / kind)
    else:
        model = Decoder(Settings.of(SMALL | {"preset": kind}).decoder_config(16, 16))
    ids, step = torch.randint(16, (2, 9)), TrainStep(model)
    with Operators() as used:
        step([Batch(ids, ids)], 1e-3)
        model.generate(ids, 2)
    assert "mm.out" in used.names
    assert not used.names & lacking
