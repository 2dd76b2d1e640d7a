"""A pretrained model in transformers: the backend against `eager` and `grouped_mm`, and our LoRA against PEFT's."""

from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks.timing import apart, race, table
from sparsegate import hf

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEERS = ("grouped_mm", "eager")
LINEARS = "sparsegate + use_fast_linears"
TOKENS, RANK = 512, 8

logging.disable_progress_bar()


def load(source, name, dtype):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, experts_implementation=name.split()[0])
    if name == LINEARS:
        hf.use_fast_linears(model)
    return model


def read_windows(source, path, count):
    """The first `count` windows of a text, [count, 512]."""
    ids = (
        AutoTokenizer.from_pretrained(source)
        .backend_tokenizer.encode(path.read_text("utf-8")[: count * TOKENS * 8])
        .ids
    )
    return torch.tensor(ids[: count * TOKENS]).view(count, TOKENS)


def decoding(model, rows):
    """A call that reads the next token of each row of real text, after a prompt of 16."""
    cache = model(rows[:, :16], logits_to_keep=1).past_key_values
    columns = iter(rows[:, 16:].split(1, dim=1))
    return lambda: model(next(columns), past_key_values=cache)


@torch.no_grad()
def inference(options, windows):
    models = {name: load(options.model, name, options.dtype) for name in (*PEERS, "sparsegate", LINEARS)}
    for rows in 1, 8:
        yield (
            f"Decode, batch {rows}",
            race({name: decoding(each, windows[:rows]) for name, each in models.items()}, 1.5),
        )
    calls = {name: lambda each=each: each(windows[:1], logits_to_keep=1) for name, each in models.items()}
    yield f"Prefill of {TOKENS}", race(calls, rounds=options.rounds, warm=True)


def make_step(options, name, lora, ids):
    model = load(options.model, name, options.dtype)
    if lora and name == "sparsegate":
        model = hf.add_lora(model, RANK)
    elif lora:
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=[], target_parameters=targets))
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True) if lora else torch.optim.SGD(trained, 1e-5)

    def step(ids=ids):
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(ids[:, :2])  # brings the weights into memory, and loads the kernels
    return step


def training(options, windows, lora):
    """Ours first. A peer is stopped once it has taken `patience` times as long as the backend."""
    limit, patience = float("inf"), 8 if lora else 2.1
    for name in [*([] if lora else [LINEARS]), "sparsegate", *options.peers]:
        seconds, peak, stopped = apart(make_step, options, name, lora, windows[:1], limit=limit)
        limit = patience * seconds if name == "sparsegate" else limit
        yield name, f"{'over ' * stopped}{seconds:.1f}", f"{'over ' * stopped}{peak / 2**30:.2f}"


@torch.no_grad()
def losses(options, windows):
    for dtype in torch.float32, torch.bfloat16:
        model, found = load(options.model, "eager", dtype), []
        for name in "eager", "sparsegate":
            model.set_experts_implementation(name)
            found.append(torch.stack([model(row, labels=row).loss for row in windows.split(1)]).mean().item())
        yield dtype, *(f"{loss:.5f}" for loss in found), f"{abs(found[1] / found[0] - 1):.5%}"


def run(options):
    windows = read_windows(options.model, options.text, max(options.windows, 8))
    if "inference" in options.parts:
        rows = (
            [what, *(f"{times[name] * 1e3:,.0f} ms, {min(map(times.get, PEERS)) / times[name]:.1f}x" for name in times)]
            for what, times in inference(options, windows)
        )
        table(["", *PEERS, "sparsegate", LINEARS], rows)
    for part, step in ("lora", f"LoRA of rank {RANK}, AdamW"), ("full", "All weights, SGD"):
        if part in options.parts:
            table([step, "Seconds a step", "Peak GiB"], training(options, windows, part == "lora"))
    if "loss" in options.parts:
        table(["dtype", "eager's loss", "Ours", "Difference"], losses(options, windows[: options.windows]))


def add_options(parser):
    parts = ["inference", "lora", "full", "loss"]
    parser.add_argument("text", type=Path, help="a text file, such as WikiText-2's test set")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.bfloat16)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="for training")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, for the loss")
    parser.add_argument("--rounds", type=int, default=2, help="of prefill")
