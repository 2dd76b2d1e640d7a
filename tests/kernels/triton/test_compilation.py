"""Every entry of the tile table, compiled for each architecture and read back from the assembler."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SHARED_KIB = {80: 99, 90: 227}  # a block's limit; 99 is that of sm_86 and sm_89, which use sm_80's tiles
MATMULS = {"activate", "matmul", "activate_backward", "weight_gradient"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory, pytestconfig):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.kernels.triton.compiler"]
    options = {"env": environment, "cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE}
    running = {each: subprocess.Popen([*command, str(each)], **options) for each in SHARED_KIB}
    outputs = {each: process.communicate()[0] for each, process in running.items()}
    assert not any(process.returncode for process in running.values())
    return {each: [json.loads(line) for line in output.splitlines()] for each, output in outputs.items()}


@pytest.fixture(params=SHARED_KIB)
def architecture(request):
    return request.param


@pytest.fixture
def kernels(reports, architecture):
    return reports[architecture]


def test_every_entry_was_compiled(kernels, architecture):
    from sparsegate.kernels.triton.tiles import TABLE

    expected = {
        (f"{8 * size}-bit, {entry.matmul.rows} rows", step)
        for size in (2, 4)
        for entry in TABLE[architecture, size]
        for step in MATMULS
    }
    assert expected <= {(each["case"], each["step"]) for each in kernels}


def test_every_kernel_fits_shared_memory_and_spills_nothing(kernels, architecture):
    assert [each for each in kernels if each["spilled"] or each["shared"] > SHARED_KIB[architecture] * 1024] == []


def test_matmuls_fetch_ahead(kernels):
    assert all(each["prefetches"] for each in kernels if each["step"] in MATMULS)


def test_large_tiles_use_wgmma_and_the_copy_engine_on_hopper(reports):
    large = [each for each in reports[90] if each["case"] in ("16-bit, 64 rows", "16-bit, 128 rows")]
    assert [each["wgmma"] for each in large if each["step"] in MATMULS] == [True] * 8
    assert [each["tma"] for each in large if each["kernel"] == "multiply"] == [True] * 6


def test_no_kernel_uses_atomics_or_tf32_unasked(kernels):
    assert not any(each["atomics"] for each in kernels)
    assert [each["case"] for each in kernels if each["tf32"]] == ["tf32"]


def test_the_assertions_survive_compilation_and_stay_out_of_the_matmuls(kernels):
    assert {each["kernel"] for each in kernels if each["asserts"]} == {"_place", "_combine"}
