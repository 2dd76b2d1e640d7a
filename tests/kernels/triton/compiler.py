"""Compile the kernels for a GPU that is not there: `python -m tests.kernels.triton.compiler 90` prints a line for each.

The backend's own steps make the launches, so each kernel is specialised exactly as it would be on the card. This is a
program of its own because Triton chooses between its interpreter and its compiler once, when it is imported.
"""

import contextlib
import io
import json
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sparsegate.kernels.activations import Activation
from sparsegate.kernels.groups import Rows
from sparsegate.kernels.quantization import FORMATS, QuantizedTensor
from sparsegate.kernels.triton import tiles
from sparsegate.kernels.triton.groups import TritonGroups

D, F, E, K = 512, 256, 8, 2
SWIGLU = Activation.of("swiglu")
EVERYTHING = Activation("gelu", True, True, 1.7, 7.0, 9.0, 8.0, 7.0, 30.0, 1.0)


def compile_in_place_of_launching(architecture, built):
    def run(kernel, *arguments, grid, warmup, **options):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = real(kernel, *arguments, grid=grid, warmup=True, **options)
        if log.getvalue():
            built.append(describe(compiled, log.getvalue()))

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    real, triton.JITFunction.run = triton.JITFunction.run, run
    tiles.architecture = lambda device: 90 if architecture == 90 else 80


def describe(compiled, log):
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        "shared": compiled.metadata.shared,
        "wgmma": "wgmma.mma_async" in ptx and "serialized" not in log,
        "tma": "cp.async.bulk.tensor" in ptx,
        "prefetches": "cp.async" in ptx,
        "tf32": ".tf32" in ptx,
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "asserts": "__assertfail" in ptx,
    }


def steps(rows_per_expert, dtype, activation=SWIGLU, stored=None, extras=False):
    """The calls of a training step by name, on tensors that are never read. `extras` are a bias and a LoRA."""
    rows = rows_per_expert * E
    groups = TritonGroups.sort(torch.zeros(rows // K, K, dtype=torch.long), E, rows, dtype)
    x, hidden = Rows(torch.empty(rows // K, D, dtype=dtype), by_token=True), Rows(torch.empty(rows, F, dtype=dtype))
    up, down = torch.empty(E, 2 * F, D, dtype=stored or dtype), torch.empty(E, D, F, dtype=stored or dtype)
    pre, weights = torch.empty(rows, 2 * F, dtype=dtype), torch.empty(rows)
    thin = [(Rows(torch.empty(rows, 16, dtype=dtype)), up.new_empty(E, 2 * F, 16))] if extras else []
    return {
        "activate": lambda: groups.activate([(x, up), *thin], up[:, :, 0] if extras else None, activation, True),
        "matmul": lambda: groups.matmul([(hidden, down)], None, dtype),
        "combine": lambda: groups.combine(pre, weights.view(-1, K), dtype),
        "sort": lambda: groups.pair_of_row,
        "activate_backward": lambda: groups.activate_backward([(x, down.mT)], pre, activation, weights),
        "weight_gradient": lambda: groups.weight_gradient(Rows(pre), x, dtype),
    }


def cases(architecture):
    """Every entry of the table, then what the entries leave out."""
    for itemsize, dtype in (2, torch.bfloat16), (4, torch.float32):
        for entry in tiles.TABLE[tiles.architecture(None), itemsize]:
            yield f"{dtype.itemsize * 8}-bit, {entry.matmul.rows} rows", steps(entry.matmul.rows, dtype)
    unusual = steps(16, torch.float16, EVERYTHING, torch.float32, extras=True)
    yield "unusual", {step: unusual[step] for step in ("activate", "activate_backward")}
    for name in "int4", "q6_k", "mxfp4":
        weight = QuantizedTensor(torch.empty(F, FORMATS[name].row_bytes(D), dtype=torch.uint8), FORMATS[name], D)
        groups, x = TritonGroups.dense(x := torch.empty(1, D, dtype=torch.bfloat16), x.dtype), Rows(x)
        unpack = partial(groups.matmul, [(x, weight[None])], None, torch.bfloat16)
        yield name, {"unpack": unpack, "dequantize": partial(groups.dequantize, weight)}
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield "tf32", {"matmul": steps(64, torch.float32)["matmul"]}


def main(architecture):
    built = []
    compile_in_place_of_launching(architecture, built)
    for case, calls in cases(architecture):
        for step, call in ({"tables": lambda: None} | calls).items():
            call()
            for each in built:
                print(json.dumps({"case": case, "step": step} | each), flush=True)
            built.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]))
