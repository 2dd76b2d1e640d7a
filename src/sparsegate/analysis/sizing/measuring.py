"""This machine's processor as `Hardware`: its ceilings, and how near to them our decoder comes."""

import math
import statistics
import timeit
from collections.abc import Callable, Iterable
from functools import cache

import torch

from sparsegate import functional
from sparsegate.analysis.sizing import ceilings
from sparsegate.analysis.sizing.hardware import Achieved, Hardware
from sparsegate.analysis.sizing.reading import decoder_outline
from sparsegate.checkpoints.precision import is_matrix
from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.kernels.quantization import FORMATS
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, Engine, Sampling
from sparsegate.models.memory import free_memory, gibibytes
from sparsegate.models.tensors import TensorSpec

_PROBE_BYTES = 512 << 20  # more than a processor's cache holds
_NARROW, _WIDE = 768, 2048
_EXPERTS, _TOP_K, _VOCAB = 16, 4, 256
_BATCHES = (4, 8, 32)
_PROMPT, _ROUNDS, _STEPS = 256, 7, 12


def measure(kinds: Iterable[str]) -> Hardware:
    """Measure the processor, on torch's threads, with each of these kinds of weight. Takes a few seconds for each."""
    if not has_cpu_kernels("cpu"):
        raise ValueError("Our CPU kernels do not run here, so cannot measure it; give tflops, bandwidth and memory.")
    if (free := free_memory(torch.device("cpu"))) < 3 * _PROBE_BYTES:
        raise MemoryError(f"Measuring takes {gibibytes(3 * _PROBE_BYTES)}, and {gibibytes(free)} is free; free some.")
    return Hardware(
        name=f"this processor, on {torch.get_num_threads()} threads",
        tflops=ceilings.flops(torch.bfloat16) / 1e12,
        fp32_tflops=ceilings.flops(torch.float32) / 1e12,
        bandwidth=ceilings.bandwidth() / 1e9,
        memory=free / 2**30,
        node_devices=1,
        source="measured",
        achieved={kind: _achieved(kind) for kind in kinds},
    )


@cache
def _achieved(kind: str) -> Achieved:
    """Time two random decoders of one size, one in many narrow layers and one in a few wide ones.

    Their steps of one token give the rate of reading and the fixed cost of a layer. A prompt gives the rate of
    arithmetic, and small batches show how far short of both a matmul of a few rows falls.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        narrow, wide = _Probe(kind, _NARROW), _Probe(kind, _WIDE)
        steps = narrow.stepper(1), wide.stepper(1)
        rounds = [[timeit.timeit(step, number=_STEPS) / _STEPS for step in steps] for _ in range(_ROUNDS)]
        batches = {batch: statistics.median(timeit.repeat(wide.stepper(batch), number=1)) for batch in _BATCHES}
        prompts = iter(torch.randint(_VOCAB, (3, 1, _PROMPT)))
        prefill = min(timeit.repeat(lambda: wide.model.generate(next(prompts), 1), number=1, repeat=3))
    narrow_time, wide_time = map(statistics.median, zip(*rounds, strict=True))
    ratio, layers = narrow.step_bytes(1) / wide.step_bytes(1), wide.outline.layers
    layer = (narrow_time - ratio * wide_time) / (narrow.outline.layers - ratio * layers)
    layer = min(max(layer, 0.0), wide_time / layers / 2)  # noise must not take it out of sense
    read = wide.step_bytes(1) / (wide_time - layer * layers)
    flops = _PROMPT * wide.outline.weight_flops / prefill

    def stall(batch: int) -> float:
        roofline = max(wide.step_bytes(batch) / read, batch * wide.outline.weight_flops / flops)
        return max((batches[batch] - layer * layers) / roofline, 1.0)

    stalls = {1: 1.0, **{batch: stall(batch) for batch in _BATCHES}, _PROMPT: 1.0}
    peak = ceilings.flops(torch.float32 if kind == "float32" else torch.bfloat16)
    by_rows = tuple((wide.outline.routings[0].rows(batch), factor) for batch, factor in stalls.items())
    return Achieved(read / ceilings.bandwidth(), flops / peak, layer, by_rows)


class _Probe:
    """A decoder of usual proportions, with all its matrices of one kind."""

    def __init__(self, kind: str, width: int) -> None:
        config, format, sized_as = _config(width, 1), FORMATS.get(kind), kind
        if format and not format.pack:  # an outline has only the formats that can be made
            sized_as = "int4" if format.block_bytes < 0.75 * format.block else "int8"
        layer_bytes = decoder_outline(config, "probe", torch.float32).weight_bytes(sized_as)
        config = _config(width, max(round(_PROBE_BYTES / layer_bytes), 1))
        self.outline = decoder_outline(config, "probe", torch.float32)
        bulk = next(weight.specs[sized_as] for weight in self.outline.weights if weight.routing)._replace(format=format)
        self.weights = {
            name: _random(name, bulk._replace(shape=specs["float32"].shape) if is_matrix(name) else specs["float32"])
            for name, specs, *_ in self.outline.weights
        }
        self.model = Decoder.of_weights(config, self.weights, None, "The probe")

    def step_bytes(self, batch: int) -> float:
        share = self.outline.routings[0].experts_hit(batch) / _EXPERTS
        return sum(each.nbytes * (share if ".experts." in name else 1) for name, each in self.weights.items())

    def stepper(self, batch: int) -> Callable[[], object]:
        """A call that decodes one more token of each sequence, once the kernels are loaded and the step is captured."""
        engine = Engine(self.model)
        for token in range(batch):
            engine.add([token], _PROMPT, Sampling(temperature=1, seed=0))
        timeit.timeit(engine.step, number=3)
        return engine.step


def _config(width: int, layers: int) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=_VOCAB,
        max_length=2 * _PROMPT,
        d_model=width,
        num_layers=layers,
        num_heads=width // 64,
        num_kv_heads=4,
        d_ff=width,
        moe=MoEConfig(d_model=width, d_expert=width // 2, num_experts=_EXPERTS, top_k=_TOP_K),
    )


def _random(name: str, spec: TensorSpec) -> torch.Tensor:
    """A few random rows, repeated: drawing and quantising all of them would take longer than the timing."""
    shape, dtype, format = spec
    if len(shape) == 1:
        return torch.ones(shape, dtype=dtype)
    # The embedding's rows all differ and outweigh what the layers add, so that tokens route independently.
    rows = torch.randn(shape) if name == "embedding" else torch.randn(_EXPERTS, shape[-1]) / shape[-1]
    if format and not format.pack:  # it cannot be made, and blocks of zeros take as long
        return rows if name == "embedding" else spec.over(torch.zeros(spec.nbytes, dtype=torch.uint8))
    rows = functional.quantize(rows, format.name) if format else rows.to(dtype)
    return torch.cat([rows] * (math.prod(shape[:-1]) // len(rows))).view(shape)
