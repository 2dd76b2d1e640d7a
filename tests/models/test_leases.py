"""A loaded model is mapped where a lease protects it, and nothing that is done to its file reaches it."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import sparsegate as sg
from sparsegate.models.leases import LeasedFile
from sparsegate.models.tensors import WeightsFile
from tests.checkpoints.samples import IDS, our_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")


def is_mapped(file):
    return str(file) in Path("/proc/self/maps").read_text()


def mapped_weights(model, file):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(file) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    return [any(weight.data_ptr() in span for span in spans) for weight in model.parameters()]


@pytest.fixture
def file(tmp_path):
    if not os.major(tmp_path.stat().st_dev):
        pytest.skip("the temporary folder is on no local disk")
    for name in ("live", "other"):
        our_model().save(tmp_path / name)
    return tmp_path / "live/model.safetensors"


WRITERS = {
    "cp": lambda file: subprocess.run(["cp", file.parents[1] / "other" / file.name, file], check=True),
    "copyfile": lambda file: shutil.copyfile(file.parents[1] / "other" / file.name, file),
    "truncate": lambda file: os.truncate(file, 0),
    "save_file": lambda file: save_file({"a": torch.zeros(1)}, file),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_model_that_is_running_keeps_its_answers_and_its_changes(write, file):
    model = sg.load(file.parent)
    assert all(mapped_weights(model, file))
    model.norm.weight.data += 1
    before, writer = model(IDS), threading.Thread(target=write, args=[file])
    writer.start()
    while writer.is_alive():
        assert torch.equal(model(IDS), before)
    assert torch.equal(model(IDS), before)


def test_threads_that_read_one_file_share_one_lease(file, monkeypatch):
    lease, opened = LeasedFile.of, WeightsFile(file)
    monkeypatch.setattr(LeasedFile, "of", lambda descriptor: time.sleep(0.1) or lease(descriptor))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: opened.leased, range(2))
    assert first is second is not None


def test_a_file_that_is_open_for_writing_is_read(file):
    with file.open("rb+") as handle:
        model = sg.load(file.parent)
        before = model(IDS)
        handle.truncate(0)
    assert torch.equal(model(IDS), before)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("event", [lambda model: model.train(), lambda _: os.waitpid(os.fork() or os._exit(0), 0)])
def test_training_and_forking_take_the_weights_out_of_their_file(event, file):
    model = sg.load(file.parent)
    before = model(IDS)
    event(model)
    assert not any(mapped_weights(model, file))
    assert torch.equal(model.eval()(IDS), before)


def test_the_lease_ends_with_the_model(file):
    sg.load(file.parent)
    gc.collect()
    assert not is_mapped(file)
    os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))  # which a lease refuses
