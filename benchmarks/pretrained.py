"""A pretrained model in our decoder, in bf16, 8 bits and 4 bits, against llama.cpp and the machine's ceilings."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import sparsegate as sg
from benchmarks import ceilings
from benchmarks.backend import GRANITE, TOKENS, read_windows
from benchmarks.timing import race, table
from sparsegate import functional
from sparsegate.checkpoints.precision import choose_format, is_matrix
from sparsegate.kernels.cpu.graph import Graph
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, DeltaNetConfig, Engine, Replies, Sampling

PEERS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_K_M"}
STEPS, ROUNDS = 64, 5


def stored(options, kind):
    """The model's folder in that precision, made if need be."""
    if kind == "bf16":
        return options.model
    if not (options.folder / kind / "config.json").exists():
        sg.quantize(options.model, options.folder / kind, kind)
    return str(options.folder / kind)


def step_bytes(model):
    """The weights that one token reads."""
    config, weights = model.config, model.state_dict()
    share = config.moe.top_k / config.moe.num_experts
    unread = weights["embedding"].nbytes if "head" in weights else 0
    return sum(each.nbytes * (share if ".experts." in name else 1) for name, each in weights.items()) - unread


def speed(model, prompts, steps=STEPS):
    """Tokens/s of prefill and of decoding, from an empty cache, with the command's default sampling."""
    Engine.of(model).clear_prefixes()
    replies = Replies(model, prompts.tolist(), steps + 1, Sampling(0.8, top_p=0.95, seed=0), end_ids=())
    replies.finish()
    measured = replies.speed
    return measured.prefill_tokens_per_second, measured.decode_tokens_per_second


def our_rates(model, prompts):
    """As llama-bench measures: a prompt of 512, and decoding from an empty context. Each prompt is new.

    The third figure is decoding's share of the read rate, which is measured beside it because it drifts.
    """
    speed(model, next(prompts)[:, :128], 4)
    times = race({"prefill": lambda: speed(model, next(prompts), 0)}, rounds=2, warm=True)
    decode = sum(speed(model, next(prompts)[:, :1])[1] for _ in range(2)) / 2
    return TOKENS / times["prefill"], decode, decode * step_bytes(model) / ceilings.bandwidth.__wrapped__()


def their_rates(options, gguf):
    sizes = ["-p", str(TOKENS), "-n", str(STEPS), "-r", "2", "-t", str(torch.get_num_threads())]
    command = [options.llama_bench, "-m", gguf, *sizes, "-o", "json"]
    return [row["avg_ts"] for row in json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))]


def medians(measure):
    return map(statistics.median, zip(*(measure() for _ in range(ROUNDS)), strict=True))


def against_llama_cpp(options, windows):
    prompts = itertools.cycle(windows.split(1))

    def row(kind, peer):
        model, gguf = sg.load(stored(options, kind)), options.folder / f"{peer}.gguf"
        prefill, decode, share, *theirs = medians(lambda: (*our_rates(model, prompts), *their_rates(options, gguf)))
        pairs = zip((prefill, decode), theirs, strict=True)
        rates = [f"{one:.0f} / {other:.0f} = {one / other:.2f}x" for one, other in pairs]
        size = sum(each.nbytes for each in model.state_dict().values())
        return f"{kind}, {peer}", *rates, f"{share:.0%}", f"{size / 1e6:.0f} / {gguf.stat().st_size / 1e6:.0f}"

    return itertools.starmap(row, PEERS.items())


def first_token_seconds(folder):
    command = [sys.executable, "-m", "sparsegate", "generate", folder, "Why is the sky blue?", "--max-tokens", "2"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.read(1)
        elapsed = time.perf_counter() - start
        process.communicate()
    return elapsed


def other_loads(options, windows):
    for kind in PEERS:
        model = sg.load(stored(options, kind))
        speed(model, windows[-1:, :128], 4)
        long, batched = speed(model, windows[:8].view(1, -1), 32), speed(model, windows[:8, :16], 32)[1]
        yield kind, *(f"{each:.0f}" for each in (*long, batched)), f"{first_token_seconds(stored(options, kind)):.1f}"


def outside_the_graph(options, windows):
    """The share of a decoded token's time that is not its captured step, over replies of 64 tokens after the first."""
    inside, replay = [], Graph.replay

    def timed(graph, inputs):
        start = time.perf_counter()
        result = replay(graph, inputs)
        inside.append(time.perf_counter() - start)
        return result

    def share(model, prompt, read, frozen):
        Engine.of(model).frozen = frozen
        replies = Replies(model, prompt.tolist(), STEPS + 1, Sampling(0.8, top_p=0.95, seed=0), end_ids=())
        next(replies)
        inside.clear()
        start = time.perf_counter()
        read(replies)
        return 1 - sum(inside) / (time.perf_counter() - start)

    for kind in PEERS:
        model, ways = sg.load(stored(options, kind)), [(Replies.finish, False), (list, True), (list, False)]
        speed(model, windows[-1:, :16], 4)
        with patch.object(Graph, "replay", timed):
            shares = [[share(model, prompt[None, :16], *way) for way in ways] for prompt in windows[:ROUNDS]]
        yield kind, *(f"{statistics.median(each):.1%}" for each in zip(*shares, strict=True))


def qwen3(layers=4):
    """Layers of Qwen3-30B-A3B's shape under a small vocabulary."""
    moe = MoEConfig(d_model=2048, d_expert=768, num_experts=128, top_k=8)
    sizes = {"d_model": 2048, "num_heads": 32, "num_kv_heads": 4, "head_dim": 128, "d_ff": 6144}
    return DecoderConfig(vocab_size=4096, max_length=4096, num_layers=layers, moe=moe, qk_norm="head", **sizes)


def qwen3_6():
    """A tenth of Qwen3.6-35B-A3B's layers and of its vocabulary."""
    moe = MoEConfig(d_model=2048, d_expert=512, num_experts=256, top_k=8, shared_experts=1, shared_gate=True)
    delta_net = DeltaNetConfig(num_heads=32, num_key_heads=16, key_dim=128, value_dim=128)
    attention = {"num_heads": 16, "num_kv_heads": 2, "head_dim": 256, "rotary": {"fraction": 0.25}}
    attention |= {"qk_norm": "head", "output_gate": True}
    layers = [{"mixer": mixer, "feed_forward": moe} for mixer in (delta_net, delta_net, delta_net, attention)]
    return DecoderConfig(vocab_size=24832, max_length=4096, d_model=2048, layers=layers)


def random_model(config, kind):
    """Each matrix repeats one random expert."""
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in Decoder(config).state_dict().items()}

    def draw(name, shape):
        weight = torch.ones(shape) if len(shape) == 1 else torch.randn(shape[-2:]) * 0.3 * shape[-1] ** -0.5
        weight = torch.randn(shape) if name == "embedding" else weight
        if is_matrix(name) and kind == "bf16":
            weight = weight.bfloat16()
        elif is_matrix(name):
            weight = functional.quantize(weight, choose_format(kind, shape[-1], is_bulk=".experts." in name).name)
        return torch.stack([weight] * shape[0]) if len(shape) == 3 else weight

    return Decoder.of_weights(config, {name: draw(name, shape) for name, shape in shapes.items()}, None, "random")


def other_shape(config, options, windows):
    for kind in PEERS:
        model = random_model(config, kind)
        prefill, decode, share = our_rates(model, iter(torch.randint(4096, (64, 1, TOKENS))))
        moe = config.moe
        # Only a prompt's last token meets the head and the last block's experts.
        weights = config.active_parameters - (2 * config.vocab_size + 3 * moe.top_k * moe.d_expert) * config.d_model
        yield kind, f"{prefill:.0f}", f"{2 * weights * prefill / 1e9:.0f}", f"{decode:.0f}", f"{share:.0%}"


@torch.no_grad()
def divergences(options, windows):
    """From the model in fp32, over the second half of each window."""

    def log_probs(model):
        return (model(window)[0, TOKENS // 2 :].log_softmax(-1) for window in windows[: options.windows].split(1))

    expected = list(log_probs(sg.load(options.model, torch.float32)))
    for kind in PEERS:
        pairs = zip(expected, log_probs(sg.load(stored(options, kind))), strict=True)
        yield kind, f"{torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).mean():.2g}"


SHAPE_COLUMNS = ["Prefill", "GOP/s", "Decode", "Of the read rate"]
PARTS = {
    "speed": (against_llama_cpp, ["Ours, against", "Prefill", "Decode", "Decode, of the read rate", "MB"]),
    "loads": (other_loads, ["", "Prefill of 4,096", "Decode after it", "Decode, batch 8", "Seconds to a first token"]),
    "outside": (outside_the_graph, ["Outside the graph", "Whole reply", "Stream, frozen", "Stream"]),
    "shape": (partial(other_shape, qwen3()), ["Qwen3's layers", *SHAPE_COLUMNS]),
    "hybrid": (partial(other_shape, qwen3_6()), ["Qwen3.6's layers", *SHAPE_COLUMNS]),
    "kl": (divergences, ["", "Mean KL"]),
}


def run(options):
    windows = read_windows(options.model, options.text, max(options.windows, 8))
    print("Rates are in tokens/s.")
    for rows, header in map(PARTS.get, options.parts):
        table(header, rows(options, windows))


def add_options(parser):
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument(
        "folder", type=Path, help="holds bf16.gguf, Q8_0.gguf and Q4_K_M.gguf; gets our quantised models"
    )
    parser.add_argument("--llama-bench", default="llama-bench", help="llama.cpp's program, built for this processor")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, for the KL")
