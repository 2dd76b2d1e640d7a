"""`train`'s step against the same model in transformers, and against the dense model of equal active parameters."""

import itertools
import statistics

import torch
from transformers import MixtralConfig, MixtralForCausalLM

from benchmarks.timing import apart, table
from sparsegate import functional
from sparsegate.data import Batch
from sparsegate.models import Decoder
from sparsegate.training.settings import Settings, read_settings
from sparsegate.training.step import TrainStep

# Small enough that routing stays as even as it begins, for every contender.
LEARNING_RATE = 1e-5
DENSE, ROUNDS = "sparsegate, dense", 3


def our_step(config, batches, precision):
    step = TrainStep(Decoder(config), precision=precision)
    return lambda: step([Batch(*next(batches))], LEARNING_RATE)


def their_step(config, batches, precision, implementation):
    """What `Trainer` does by default: the balance loss, clipping and fused AdamW."""
    model = MixtralForCausalLM(
        MixtralConfig(
            vocab_size=config.vocab_size,
            hidden_size=config.d_model,
            intermediate_size=config.moe.d_expert,
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.layers[0].mixer.num_heads,
            num_key_value_heads=config.layers[0].mixer.num_kv_heads,
            num_local_experts=config.moe.num_experts,
            num_experts_per_tok=config.moe.top_k,
            tie_word_embeddings=config.tie_embeddings,
            output_router_logits=True,
            use_cache=False,
            experts_implementation=implementation,
        )
    ).train()
    assert count(model) == count(Decoder(config))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step():
        ids, _ = next(batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def make_step(name, given, precision):
    settings = Settings.of(given | {"preset": "dense", "moe": {}} if name == DENSE else given)
    config = settings.decoder_config(settings.vocab_size, settings.context)
    text = torch.randint(settings.vocab_size, (8, settings.batch_size, settings.context + 1))
    batches = itertools.cycle([(rows[:, :-1].contiguous(), rows[:, 1:].contiguous()) for rows in text])
    if name.startswith("sparsegate"):
        return our_step(config, batches, precision)
    return their_step(config, batches, precision, name.split()[-1])


def run(options):
    """Each has a process of its own: in a shared one, all would run on the heap that the others had shaped."""
    given = read_settings(assignments=options.set)
    settings, precision = Settings.of(given), torch.bfloat16 if functional.has_fast_bfloat16("cpu") else torch.float32
    turns = {name: [] for name in ("sparsegate", DENSE, *(f"transformers, {name}" for name in options.peers))}
    for name in [*turns] * ROUNDS:
        turns[name].append(apart(make_step, name, given, precision, budget=2).seconds)
    times = {name: statistics.median(each) for name, each in turns.items()}
    tokens = settings.batch_size * settings.context
    print(f"Size {settings.size}, {tokens} tokens a step, {precision}.")
    rows = [[name, f"{tokens / each:,.0f}", f"{each / times['sparsegate']:.2f}"] for name, each in times.items()]
    table(["Model", "Tokens/s", "sparsegate's rate over this"], rows)


def add_options(parser):
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of `train`")
    parser.add_argument("--peers", nargs="*", default=["grouped_mm", "eager"])
