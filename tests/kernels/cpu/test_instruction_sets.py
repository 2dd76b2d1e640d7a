"""Every row of the table, on whatever processor runs the tests.

A tile of any width runs anywhere, since LLVM splits or widens its vectors; the bf16 instruction is emulated where it is
missing. That proves the loops and layouts. Compiling for the real target then proves that the instructions exist.
"""

import dataclasses
import itertools
import os
import platform
import re
import subprocess
import sys
from functools import partial

import llvmlite.binding as llvm
import numba
import pytest
import torch

from sparsegate.functional import Activation, linear
from sparsegate.kernels.cpu import epilogues, isa, pairs, tasks
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.runtime import Variant
from tests.functional import cases, oracle

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its own architecture only")


def add_pairs_in_fp32(code, total, left, right):
    def halves(value):
        bits, constant = value.bits()
        return value.like(code.builder.shl(bits, constant(16))), value.like(code.builder.and_(bits, constant(-65536)))

    for one, other in zip(halves(left), halves(right), strict=True):
        total = total + one * other
    return total


@pytest.fixture(params=isa.BY_PREFERENCE, ids=lambda each: each.name)
def dtypes(request, monkeypatch):
    """Put the backend on one instruction set, and give the dtypes to try there."""
    chosen = request.param
    if chosen.pair_product and chosen not in isa.supported():
        chosen = dataclasses.replace(chosen, name="emulated")
        monkeypatch.setattr(Code, "add_words", add_pairs_in_fp32)
    monkeypatch.setattr(isa, "for_products", lambda dtype: chosen)
    monkeypatch.setattr(isa, "widest", lambda: isa.AVX512 if chosen.pair_product else chosen)
    return [torch.bfloat16] if chosen.pair_product else [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_the_experts_match_the_oracle(dtypes, layout):
    for dtype in dtypes:
        for sizes in (2, 13, 7, 3, 2), (11, 64, 33, 2, 2), (61, 75, 131, 2, 2), (25, 2101, 9, 1, 2):
            ids, tensors = cases.make(*sizes, dtype=dtype, bias=True, rank=3)
            tensors |= {name: cases.laid_out(tensors[name], layout) for name in ("up", "down")}
            cases.check(ids, tensors, backend="cpu")


def test_every_ragged_edge_is_exact_on_small_integers(dtypes):
    for dtype, size, axis in itertools.product(dtypes, range(1, 70), range(3)):
        rows, columns, depth = (size if i == axis else other for i, other in enumerate((14, 33, 35)))
        x, weight, grad = (torch.randint(-1, 2, shape) for shape in ((rows, depth), (columns, depth), (rows, columns)))
        got = oracle.results(partial(linear, backend="cpu"), {"x": x.to(dtype), "weight": weight.to(dtype)}, grad)
        expected = {"out": x @ weight.T, "x": grad @ weight, "weight": grad.T @ x}
        assert all(torch.equal(got[name].long(), value) for name, value in expected.items()), (dtype, size, axis)


def test_interleaved_gates_and_fp32_weights_under_autocast_match_the_oracle(dtypes):
    ids, tensors = cases.make(60, d=45, f=29)
    swiglu = oracle.ACTIVATIONS["swiglu"]
    with torch.autocast("cpu", torch.bfloat16):
        activation = Activation(interleaved=True)
        cases.check(
            ids, tensors, activation, lambda h: swiglu(h.view(-1, 2).T.flatten()), torch.bfloat16, backend="cpu"
        )


@on_x86
def test_the_avx512_bf16_kernel_compiles_to_its_instruction(tmp_path):
    program = (
        "import torch; from sparsegate.kernels.cpu import isa, tasks;"
        "print(tasks.products.compiled(isa.for_products(torch.bfloat16))._library.get_asm_str())"
    )
    features = ",".join(f"+{name}" for name in (*isa.AVX512_BF16.features, *isa.AVX512.features, *isa.AVX2.features))
    target = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_tile_stays_in_registers(done.stdout, "vdpbf16ps", r"%zmm.*\(%r[sb]p\)|\(%r[sb]p\).*%zmm", isa.AVX512_BF16)


def test_the_neon_kernels_compile_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")

    def assemble(kernel, activation=None):
        compiled = numba.cfunc(kernel.signature(Variant(isa.NEON, activation)), error_model="numpy", _nrt=False)
        source = compiled(kernel.function).inspect_llvm()
        return machine.emit_assembly(llvm.parse_assembly(re.sub(r"^target .*$", "", source, flags=re.MULTILINE)))

    assert_tile_stays_in_registers(assemble(tasks.products), "fmla", r"q\d+, .*\[sp", isa.NEON)
    assert "fmla" in assemble(pairs.combine)
    assert "fmla" in assemble(epilogues.backward, Activation())


def assert_tile_stays_in_registers(assembly, instruction, spill, target):
    loop = max(re.split(r"^\S+:", assembly, flags=re.MULTILINE), key=lambda block: block.count(instruction))
    assert loop.count(instruction) == target.lanes * target.rows * target.vectors
    assert not re.search(spill, loop)
