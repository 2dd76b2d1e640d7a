"""One model folder, however the model is spread over ranks."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path

from torch import Tensor

from sparsegate.checkpoints import Source
from sparsegate.checkpoints.adapters import Adapter, to_peft
from sparsegate.checkpoints.exporting import to_transformers
from sparsegate.models import Decoder, DecoderConfig, LanguageModel, Tokenizer
from sparsegate.models.lazy_checkpoint import LazyCheckpoint, own_format
from sparsegate.models.memory import gibibytes
from sparsegate.models.storage import output_folder, staged
from sparsegate.models.tensors import LazyTensor, TensorSpec
from sparsegate.parallel.storage import pieces_for_main
from sparsegate.parallel.world import World
from sparsegate.training.settings import Settings

Format = Callable[[DecoderConfig, Mapping[str, LazyTensor], Tokenizer | None], LazyCheckpoint]
"""Turns a decoder into the files that it is stored as."""


def format_of_run(settings: Settings) -> Format:
    """A fine-tune is stored for whatever read its base."""
    if settings.from_model is None or (base := Source(settings.from_model)).is_ours:
        return own_format
    if settings.lora:
        return partial(to_peft, base)
    return partial(to_transformers, base=Adapter(base).base if base.is_adapter else base)


def save_model(model: LanguageModel, folder: str | PathLike[str]) -> None:
    """As `model.save`, for all ranks to call together. The folder loads in one process."""
    with ExitStack() as held:
        replace_model(model, World().on_main(lambda: held.enter_context(output_folder(Path(folder)))))


def replace_model(model: LanguageModel, folder: Path, stored_as: Format = own_format) -> None:
    """Write the model's files over those in `folder`. A model of transformers has a format of its own."""
    world = World()
    if not isinstance(model, Decoder):
        world.on_main(lambda: _save_over(model, folder))
        return
    world.on_all(model.check_savable)
    weights = model.state_dict()
    world.on_all(lambda: _write(model, weights, folder, stored_as) if world.is_main else _supply(weights))


def check_disk_space(folder: Path, model: LanguageModel, settings: Settings) -> None:
    """Refuse a run whose files the disk cannot hold. Each new one is written before the last is removed."""
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    is_adapter = settings.lora and format_of_run(settings) is not own_format
    stored = trained if is_adapter else sum(TensorSpec.of(weight).nbytes for weight in model.parameters())
    checkpoint = 2 * trained + (trained if settings.from_model else stored)  # with AdamW's two moments
    saves_twice = any(map(settings.is_checkpoint, range(1, settings.steps)))
    needed = checkpoint + stored + (max(checkpoint, stored) if saves_twice else 0)
    free = shutil.disk_usage(folder).free + sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    if needed > free:
        raise OSError(
            f"The run's model and checkpoints take at least {gibibytes(needed)}, and the disk of {folder} has "
            f"{gibibytes(free)} for them; free some, or choose another folder."
        )


def _save_over(model: LanguageModel, folder: Path) -> None:
    with staged(folder) as scratch:
        model.save(scratch)


def _write(model: Decoder, weights: dict[str, Tensor], folder: Path, stored_as: Format) -> None:
    """Call for one weight after another, and write its pieces as they come."""
    world = World()
    coming: Iterator[Tensor] = iter(())

    def pieces(name: str) -> Iterator[Tensor]:
        nonlocal coming
        world.gather(name)
        coming = pieces_for_main(weights[name])
        return coming

    tensors = {name: LazyTensor(TensorSpec.of(weight), partial(pieces, name)) for name, weight in weights.items()}
    try:
        stored_as(model.config, tensors, model.tokenizer).write(folder)
    finally:
        deque(coming, maxlen=0)  # or, after a fault, the ranks that are sending would never hear of it
        world.gather("")


def _supply(weights: dict[str, Tensor]) -> None:
    while name := World().gather("")[0]:
        deque(pieces_for_main(weights[name]), maxlen=0)
