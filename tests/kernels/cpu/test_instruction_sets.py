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
from llvmlite import ir
from llvmlite.binding.targets import FeatureMap

from sparsegate.functional import Activation, linear, quantize
from sparsegate.kernels.cpu import epilogues, integers, isa, pairs, tasks
from sparsegate.kernels.cpu.emit import Code
from sparsegate.kernels.cpu.lanes import I64, Int, Lanes
from sparsegate.kernels.cpu.runtime import Variant
from sparsegate.kernels.quantization import FORMATS
from tests.functional import cases, oracle

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its own architecture only")


def out_of_line(emulation):
    """Emit an emulated instruction once and call it. LLVM takes minutes over the hundreds of copies in a tile."""

    def call(code, *operands):
        module, kinds = code.builder.module, [each.ir.type for each in operands]
        name = f"{emulation.__name__}_{code.lanes}"
        if name not in module.globals:
            function = ir.Function(module, ir.FunctionType(kinds[0], kinds), name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            inner = Code(ir.IRBuilder(function.append_basic_block()), code.isa, None)
            inner.builder.ret(emulation(inner, *(Lanes(inner.builder, each) for each in function.args)).ir)
        return operands[0].like(code.builder.call(module.globals[name], [each.ir for each in operands]))

    return call


@out_of_line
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
    if chosen.pairs and chosen not in isa.supported():
        chosen = dataclasses.replace(chosen, name="emulated")
        monkeypatch.setattr(Code, "add_words", add_pairs_in_fp32)
        monkeypatch.setattr(Code, "_round_for_pairs", Code._to_bfloat16)
    monkeypatch.setattr(isa, "for_matmul", lambda dtype: chosen)
    monkeypatch.setattr(isa, "widest", lambda: isa.AVX512 if chosen.pairs else chosen)
    return [torch.bfloat16] if chosen.pairs else [torch.float32, torch.bfloat16, torch.float16]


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


@out_of_line
def add_bytes_one_by_one(code, total, codes, values):
    builder, (sums, constant) = code.builder, total.bits()

    def byte(words, place, signed):
        top = builder.shl(words.bits()[0], constant(24 - 8 * place))
        return (builder.ashr if signed else builder.lshr)(top, constant(24))

    for place in range(4):
        sums = builder.add(sums, builder.mul(byte(codes, place, code.isa.quads.signed), byte(values, place, True)))
    return total.like(sums)


@pytest.mark.parametrize("name", ["avx512-vnni", "neon-dot"])
def test_quantised_matmuls_agree_with_this_processors_own(name, monkeypatch):
    problems = [
        (torch.randn(rows, width), quantize(torch.randn(75, width), kind))
        for rows, width, kind in itertools.product((1, 5, 29), (96, 1184), ("int8", "int4"))
    ]
    expected = [linear(*problem) for problem in problems]
    chosen = next(each for each in isa.FOR_INTEGERS if each.name == name)
    monkeypatch.setattr(isa, "for_integers", lambda: dataclasses.replace(chosen, name=f"emulated-{name}"))
    monkeypatch.setattr(integers, "add_quads", add_bytes_one_by_one)
    for problem, wanted in zip(problems, expected, strict=True):
        assert (linear(*problem) - wanted).norm() <= 1e-5 * wanted.norm()


@on_x86
@pytest.mark.parametrize(
    ("choice", "target", "instruction", "words"),
    [
        ("for_matmul(torch.bfloat16)", isa.AVX512_BF16, "vdpbf16ps", 16),
        ("with_weights(isa.for_integers(), FORMATS['int4'])", isa.FOR_INTEGERS[0], "vpdpbusd", 1),
    ],
    ids=["bf16", "vnni"],
)
def test_the_avx512_kernels_compile_to_their_instructions(tmp_path, choice, target, instruction, words):
    program = (
        "import torch; from sparsegate.kernels.cpu import isa, tasks;"
        "from sparsegate.kernels.quantization import FORMATS;"
        f"print(tasks.grouped_matmul.compiled(isa.{choice})._library.get_asm_str())"
    )
    features = ",".join(f"+{name}" for name in (*target.features, *isa.AVX512.features, *isa.AVX2.features))
    machine = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | machine, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_tile_stays_in_registers(done.stdout, instruction, r"\(%r[sb]p\).*%zmm|%zmm.*\(%r[sb]p\)", target, words)


def test_the_neon_kernels_compile_for_arm():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")

    def assemble(kernel, target=isa.NEON, activation=None):
        compiled = numba.cfunc(kernel.signature(Variant(target, activation)), error_model="numpy", _nrt=False)
        source = re.sub(r"^target .*$", "", compiled(kernel.function).inspect_llvm(), flags=re.MULTILINE)
        return machine.emit_assembly(llvm.parse_assembly(source))

    assert_tile_stays_in_registers(assemble(tasks.grouped_matmul), "fmla", r"q\d+, .*\[sp", isa.NEON, 4)
    assert "fmla" in assemble(pairs.combine)
    assert "fmla" in assemble(epilogues.backward, activation=Activation())

    # Numba would compile this one for the host too, which lacks the instruction. The function itself asks for dotprod.
    module, target = ir.Module(), isa.with_weights(isa.FOR_INTEGERS[-1], FORMATS["int8"])
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "quads")
    code = Code(ir.IRBuilder(function.append_basic_block()), target, None)
    at = Int(code.builder, function.args[0])
    code.store(at, integers.add_quads(code, code.load(at), code.load(at + 16), code.load(at + 32)))
    code.builder.ret_void()
    assert "sdot" in machine.emit_assembly(llvm.parse_assembly(str(module)))


@pytest.fixture
def probed(monkeypatch):
    """Replace what LLVM and the system say of the processor."""
    cached = isa.features, isa.supported, isa.for_integers

    def pretend(triple, listed, capabilities=(), stated=None):
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: FeatureMap(dict.fromkeys(listed.split(), True)))
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict(capabilities))
        monkeypatch.setattr(numba.config, "CPU_FEATURES", stated)
        for each in cached:
            each.cache_clear()

    yield pretend
    for each in cached:
        each.cache_clear()


@pytest.mark.parametrize(("triple", "listed"), [("aarch64-linux-gnu", "neon crc"), ("arm64-apple-darwin23", "")])
def test_arm_is_asked_for_what_llvm_does_not_report(probed, triple, listed):
    probed(triple, listed, {"dot": True, "bf16": True})
    assert isa.features() >= {"neon", "dotprod", "bf16"}
    assert isa.for_integers().name == "neon-dot"
    probed(triple, listed, {"dot": False, "bf16": False})
    assert (isa.supported(), isa.for_integers(), "bf16" in isa.features()) == ((isa.NEON,), None, False)
    probed(triple, listed, {"dot": True}, stated="+neon")
    assert isa.for_integers() is None


def test_no_kernel_uses_avx_where_numba_has_switched_it_off(probed, monkeypatch):
    monkeypatch.setattr(numba.config, "ENABLE_AVX", 0)
    probed("x86_64-linux-gnu", "avx avx2 avxvnni avx512f avx512bw avx512vnni fma f16c")
    assert (isa.supported(), isa.for_integers()) == ((), None)


def assert_tile_stays_in_registers(assembly, instruction, spill, target, words):
    """Some loop holds the tile's products for so many words, and touches no vector on the stack."""
    blocks = re.split(r"^\S+:|^\tjne\t", assembly, flags=re.MULTILINE)  # what follows a loop may have no label
    loops = [block for block in blocks if block.count(instruction) == words * target.rows * target.vectors]
    assert any(not re.search(spill, loop) for loop in loops)
