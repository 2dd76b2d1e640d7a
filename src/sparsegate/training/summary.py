"""What a finished run reports."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch

from sparsegate import functional
from sparsegate.data import Corpus
from sparsegate.layers.shards import is_sharded
from sparsegate.models import generate
from sparsegate.models.running import device_of, tokenizer_of
from sparsegate.parallel.world import World
from sparsegate.training.metrics import final_mean, read_records
from sparsegate.training.settings import Settings
from sparsegate.training.step import TrainStep

PLOT_FILE = "training.png"

_SAMPLE_TOKENS = 96
_SAMPLE_CANDIDATES = 32


@dataclass(frozen=True)
class RunResult:
    """A finished run.

    Attributes:
        train_loss: the mean over the last tenth of the steps.
        initial_valid_loss: that of the model that a fine-tuning run started from.
        tokens_per_second: of all ranks in the training steps alone, without validation and checkpoints.
        ranks: the processes that ended the run.
        expert_parallel: over how many of them each layer's experts were spread.
    """

    steps: int
    train_loss: float
    valid_loss: float
    initial_valid_loss: float | None
    tokens_per_second: float
    backend: str
    device: str
    precision: str
    out: str
    plot: str
    sample: str
    ranks: int = 1
    expert_parallel: int = 1


def summarize(folder: Path, settings: Settings, step: TrainStep, corpus: Corpus, world: World) -> RunResult:
    def report() -> RunResult:
        from sparsegate.training.plots import plot_run  # Matplotlib takes a second to import

        records, device = read_records(folder), device_of(step.model)
        plot_run(records, folder / PLOT_FILE)
        return RunResult(
            steps=settings.steps,
            train_loss=final_mean(records, "loss"),
            valid_loss=records[-1]["valid_loss"],
            initial_valid_loss=records[0].get("initial_valid_loss"),
            tokens_per_second=records[-1]["tokens_per_second"],
            backend=functional.choose_backend("auto", device, step.precision),
            device=str(device),
            precision=str(step.precision).removeprefix("torch."),
            out=str(folder),
            plot=str(folder / PLOT_FILE),
            sample=text or _sample(step, corpus, settings.seed),
            ranks=world.size,
            expert_parallel=step.sharding.expert_ranks if step.sharding else 1,
        )

    needs_all_ranks = any(map(is_sharded, step.model.parameters()))
    text = _sample(step, corpus, settings.seed) if needs_all_ranks else None
    with world.without_timeout():
        return world.on_main(report)


def _sample(step: TrainStep, corpus: Corpus, seed: int) -> str:
    """The opening of a held-out row, with the model's completion of it."""
    model, tokenizer, rows = step.model, tokenizer_of(step.model), corpus.valid_rows()[:_SAMPLE_CANDIDATES]
    openings = (_opening(row.tolist()[len(tokenizer.start_ids) :])[: model.max_length // 2] for row in rows)
    # The wordiest, so that the sample does not start inside a table of numbers.
    prompt = max(map(tokenizer.decode, openings), key=lambda text: sum(map(str.isalpha, text)))
    ids = tokenizer.encode(prompt, add_special_tokens=True)[: model.max_length - 1] or list(tokenizer.end_ids[:1])
    count, given = min(_SAMPLE_TOKENS, model.max_length - len(ids)), torch.tensor([ids], device=device_of(model))
    with step.autocast():  # past any end token, so that the ranks of a sharded model stop together
        completion = generate(model, given, count, 0.8, top_p=0.95, seed=seed)[0, len(ids) :].tolist()
    text = tokenizer.decode([*ids, *takewhile(lambda token: token not in tokenizer.end_ids, completion)])
    return prompt + text[len(tokenizer.decode(ids)) :]


def _opening(row: list[int]) -> list[int]:
    """Return a conversation up to its first reply, or the first words of a text."""
    prompt = list(takewhile(lambda token: token < 0, row))
    return [max(token, ~token) for token in (prompt if len(prompt) > 1 else row[:8])]
