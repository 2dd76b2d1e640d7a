"""A model's loss on text."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from sparsegate.data import (
    Paths,
    as_paths,
    batches,
    check_windows,
    choose_context,
    find_files,
    read_windows,
    total_loss,
)
from sparsegate.models.interface import IGNORE, LanguageModel
from sparsegate.models.running import tokenizer_of


@dataclass(frozen=True)
class Evaluation:
    """`loss` is in nats per token. `tokens` counts those predicted, which is all but the first of each window."""

    loss: float
    perplexity: float
    bits_per_byte: float
    tokens: int


def evaluate(
    model: LanguageModel,
    data: Paths,
    context: int | None = None,
    windows: int | None = None,
    on_batch: Callable[[int], None] = lambda tokens: None,
    *,
    column: str | None = None,
) -> Evaluation:
    """Score files or folders of data: of a conversation only the replies, and of a dataset its held-out splits.

    Args:
        context: tokens in a window. By default the model's own length, up to 1024.
        windows: stop after this many.
        on_batch: called with the number of tokens scored so far.
        column: the one that holds the text or the messages, in a file of rows.
    """
    check_windows(context, windows)
    context = choose_context(model, context)
    tokenizer, files = tokenizer_of(model), find_files(data, column, held_out=True)
    nats, tokens, size = 0.0, 0, 0
    for batch in batches(islice(read_windows(files, tokenizer, context, column), windows)):
        nats += total_loss(model, batch)
        tokens += batch.scored
        size += sum(tokenizer.count_bytes(row[row != IGNORE].tolist()) for row in batch.targets)
        on_batch(tokens)
    if not size:
        raise ValueError(
            f"There is nothing to score in {', '.join(map(str, as_paths(data)))}; a document needs two tokens."
        )
    loss = nats / tokens
    if not loss < math.log(sys.float_info.max):
        raise FloatingPointError(f"The model's loss is {loss}; its weights are damaged or overflow their dtype.")
    return Evaluation(loss, math.exp(loss), nats / math.log(2) / size, tokens)
