"""On a GPU: test the backends, time the triton backend beside transformers and Liger-Kernel, and sweep its tiles."""

import importlib.util
import itertools
import os
import subprocess
import sys
from functools import lru_cache, partial
from pathlib import Path

import torch

from benchmarks import op
from benchmarks.timing import race, table
from sparsegate import functional

SHAPES = [(2048, 768, 128, 8), (4096, 512, 128, 8), (4096, 14336, 8, 2)]
TESTS = [
    "tests/functional/test_experts.py",
    "tests/models/test_on_gpu.py",
    *(f"tests/kernels/triton/test_{name}.py" for name in ("kernels", "device")),
]
DTYPE = torch.bfloat16
ROUTINGS = 8  # calls cycle through so many draws, so that few tokens do not find their experts in L2
QUEUED = 4  # calls between two waits for the device
SWEPT = {16: [32, 64, 128], 32: [64, 128, 256], 64: [64, 128, 256], 128: [128, 256]}  # columns, by rows


@lru_cache(1)
def quantized(layer):
    """Each expert is a copy of the first, as in the layer itself."""
    firsts = [functional.quantize(stack[:1], "int4") for stack in (layer.gate_up_proj, layer.down_proj)]
    return [torch.cat([first] * len(layer.down_proj)) for first in firsts]


def forward(name, layer, x, ids, weights):
    if name in ("triton", "torch"):
        return functional.experts(x, ids, weights, layer.gate_up_proj, layer.down_proj, backend=name)
    if name == "int4":
        return functional.experts(x, ids, weights, *quantized(layer))
    if name == "liger":
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

        return LigerFusedMoEFunction.apply(x, layer.gate_up_proj, layer.down_proj, ids.int(), weights)
    return op.forward(name, layer, x, ids, weights)


class Problem:
    """One layer and its inputs, with even routing."""

    def __init__(self, layer, choices, tokens):
        self.layer, (experts, width, _), device = layer, layer.down_proj.shape, layer.down_proj.device
        self.x = torch.randn(tokens, width, dtype=DTYPE, device=device, requires_grad=True)
        self.weights = torch.rand(tokens, choices, device=device).softmax(-1).to(DTYPE).requires_grad_()
        self.routings = list(torch.rand(ROUTINGS, tokens, experts, device=device).topk(choices).indices)
        self.expert_size = (layer.gate_up_proj.numel() + layer.down_proj.numel()) // experts

    def seconds(self, names, training):
        turns = itertools.cycle(self.routings)

        def call(name):
            with torch.set_grad_enabled(training):
                out = forward(name, self.layer, self.x, next(turns), self.weights)
            if training:
                torch.autograd.grad(out, (self.x, self.weights, *self.layer.parameters()), self.x.detach())

        return time_on(self.x.device, {name: partial(call, name) for name in names})

    @torch.no_grad()
    def replayed_seconds(self, name):
        """A forward call inside a CUDA graph, where Python costs nothing."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for ids in self.routings:
                forward(name, self.layer, self.x, ids, self.weights)
        return time_on(self.x.device, {name: graph.replay}, budget=0.1)[name] / ROUTINGS

    def saved_bytes(self, name):
        """What a forward pass leaves allocated: its output, and all that it saves for backward."""
        before = torch.cuda.memory_allocated()
        out = forward(name, self.layer, self.x, self.routings[0], self.weights)
        return max(torch.cuda.memory_allocated() - before, out.nbytes)


def time_on(device, calls, **options):
    """Wall-clock seconds a call, launches included."""

    def finish(call):
        for _ in range(QUEUED):
            call()
        torch.get_device_module(device).synchronize(device)

    times = race({name: partial(finish, call) for name, call in calls.items()}, **options)
    return {name: seconds / QUEUED for name, seconds in times.items()}


def make_layer(shape, device):
    with device:
        return op.make_layers(shape, DTYPE)[0]


def compare(options):
    trainers = ["triton", "torch", "grouped_mm", *(["liger"] if importlib.util.find_spec("liger_kernel") else [])]
    decoders = ["triton", "int4", "torch", "grouped_mm", "batched_mm"]
    source = torch.empty(2**30, dtype=torch.uint8, device=options.device)
    rate = 2 * len(source) / time_on(options.device, {"copy": source.clone})["copy"]
    training, decoding = [], []
    for shape in options.shape or SHAPES:
        layer, label = make_layer(shape, options.device), ", ".join(map(str, shape))
        problem = Problem(layer, shape[3], options.tokens)
        for backward in False, True:
            operations = (6 if backward else 2) * problem.weights.numel() * problem.expert_size
            rates = [f"{operations / each / 1e12:.0f}" for each in problem.seconds(trainers, backward).values()]
            saved = f"{problem.saved_bytes('triton') / problem.saved_bytes('grouped_mm'):.0%}" if backward else ""
            training.append([label, "with backward" if backward else "forward", *rates, saved])
        for tokens in options.decode:
            problem = Problem(layer, shape[3], tokens)
            size = problem.expert_size * DTYPE.itemsize
            copies_fit = problem.weights.numel() * size < 2**33  # batched_mm copies an expert for each pair
            times = problem.seconds(decoders if copies_fit else decoders[:-1], training=False)
            floor = sum(len(ids.unique()) for ids in problem.routings) / ROUTINGS * size / rate
            cells = [f"{times[name] * 1e6:.0f}" if name in times else "" for name in decoders]
            replayed = [problem.replayed_seconds(name) for name in ("triton", "int4", "grouped_mm")]
            cells += [f"{seconds * 1e6:.0f}" for seconds in replayed]
            decoding.append([label, tokens, *cells, f"{floor / replayed[0]:.0%}"])
    print(f"TFLOP/s in bf16, at T = {options.tokens}. `triton` and `torch` are sparsegate's backends.")
    table(["D, F, E, K", "Pass", *trainers, "Memory held for backward, of grouped_mm's"], training)
    print(f"\nMicroseconds a forward call. Memory copies at {rate / 1e12:.2f} TB/s, reads and writes together.")
    graphs = [f"{name}, in a graph" for name in ("triton", "int4", "grouped_mm")]
    table(["D, F, E, K", "T", *decoders, *graphs, "triton's share of that rate, in a graph"], decoding)


def sweep(options):
    """Time each step under other tiles, at the first shape, with as many rows per expert as each entry serves."""
    from triton.runtime.errors import OutOfResources

    from sparsegate.kernels.groups import Rows
    from sparsegate.kernels.triton import tiles
    from sparsegate.kernels.triton.groups import TritonGroups

    shape = (options.shape or SHAPES)[0]
    (_, _, experts, choices), layer, swiglu = shape, make_layer(shape, options.device), functional.Activation()
    up, down = layer.gate_up_proj.detach(), layer.down_proj.detach()
    entries = tiles.TABLE[tiles.architecture(options.device), DTYPE.itemsize]

    def rows_of(entry):
        tokens = options.tokens if entry is entries[-1] else entry.matmul.rows * experts // choices
        problem = Problem(layer, choices, tokens)
        groups = TritonGroups.sort(problem.routings[0], experts, tokens * choices, DTYPE)
        x, weights, entry = (
            Rows(problem.x.detach(), by_token=True),
            groups.to_rows(problem.weights).float(),
            groups.tiles,
        )
        hidden, pre = groups.activate([(x, up)], None, swiglu, True)
        steps = {
            "matmul": lambda: groups.matmul([(Rows(hidden), down)], None, DTYPE),
            "activate": lambda: groups.activate([(x, up)], None, swiglu, True),
            "activate_backward": lambda: groups.activate_backward([(x, down.mT)], pre, swiglu, weights),
            "weight_gradient": lambda: groups.weight_gradient(Rows(pre), x, DTYPE),
        }
        for step, call in steps.items():
            current, times = getattr(entry, step), {}
            for tile in neighbours(current):
                groups.tiles = entry._replace(**{step: tile})
                try:
                    times |= time_on(options.device, {tile: call}, budget=0.05)
                except OutOfResources:
                    continue
            best = min(times, key=times.get)
            yield [step, tuple(current), f"{times[current] * 1e6:.0f}", tuple(best), f"{times[best] * 1e6:.0f}"]

    print(f"\nTiles are ({', '.join(tiles.Tile._fields)}); times are in microseconds.")
    table(["Step", "The table's", "Time", "The fastest", "Time"], itertools.chain.from_iterable(map(rows_of, entries)))


def neighbours(tile):
    """A tile, and those that differ from it in one respect. Sweep again after an edit to walk further."""
    changes = {
        "columns": SWEPT[tile.rows],
        "depth": [max(16, tile.depth // 2), 2 * tile.depth],
        "warps": [4, 8],
        "stages": [max(2, tile.stages - 1), tile.stages + 1],
        "tma": [False],
        "strip": [max(32, tile.strip // 2), 2 * tile.strip],
        "tma_stores": [False, tile.tma],
        "persistent": [False, tile.tma_stores],
    }
    return {tile, *(tile._replace(**{name: value}) for name, values in changes.items() for value in values)}


def run(options):
    if options.device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("This benchmark needs an NVIDIA GPU and a CUDA build of torch, and finds none.")
        torch.cuda.set_device(options.device.index or 0)
        print(torch.cuda.get_device_name(), end="\n\n", flush=True)
    if not options.skip_tests:  # most of the time goes to compiling, so several processes share it
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses=8", f"--device={options.device}"]
        if subprocess.run([*command, *TESTS], cwd=Path(__file__).parents[1]).returncode:
            sys.exit("The tests failed, so nothing was timed.")
    if not options.tune_liger:
        os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"
        print("Liger-Kernel, if installed, runs untuned and below its best; --tune-liger gives it its minutes.\n")
    compare(options)
    if options.sweep:
        sweep(options)


def add_options(parser):
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("D", "F", "E", "K"))
    parser.add_argument("--tokens", type=int, default=32768, help="for training")
    parser.add_argument("--decode", nargs="+", type=int, default=[1, 4, 16, 64], metavar="T")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--tune-liger", action="store_true", help="let Liger-Kernel autotune, as it does by default")
    parser.add_argument("--sweep", action="store_true", help="also time the tile table's neighbours")
