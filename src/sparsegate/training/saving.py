"""One model folder, however the model is spread over ranks."""

import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path

from torch import Tensor

from sparsegate.layers.shards import is_sharded
from sparsegate.models import Decoder, LanguageModel
from sparsegate.models.lazy_checkpoint import LazyCheckpoint
from sparsegate.models.memory import gibibytes
from sparsegate.models.storage import output_folder, staged
from sparsegate.models.tensors import LazyTensor, TensorSpec
from sparsegate.parallel.storage import pieces_for_main
from sparsegate.parallel.world import World
from sparsegate.training.settings import Settings


def save_model(model: LanguageModel, folder: str | PathLike[str]) -> None:
    """As `model.save`, for all ranks to call together. The folder loads in one process."""
    with ExitStack() as held:
        replace_model(model, World().on_main(lambda: held.enter_context(output_folder(Path(folder)))))


def replace_model(model: LanguageModel, folder: Path) -> None:
    """Write the model's files over those in `folder`."""
    world = World()
    if isinstance(model, Decoder) and any(map(is_sharded, model.parameters())):
        world.on_all(model.check_savable)
        weights = model.state_dict()
        world.on_all(lambda: _write(model, weights, folder, world) if world.is_main else _supply(weights, world))
    else:
        world.on_main(lambda: _write_whole(model, folder))


def check_disk_space(folder: Path, model: LanguageModel, settings: Settings) -> None:
    """Refuse a run whose checkpoints the disk cannot hold. A new one is written before the last is removed."""
    trained = sum(weight.numel() * weight.itemsize for weight in model.parameters() if weight.requires_grad)
    saves_twice = any(map(settings.is_checkpoint, range(1, settings.steps)))
    needed = 3 * trained * (2 if saves_twice else 1) + trained  # a checkpoint has AdamW's two moments too
    free = shutil.disk_usage(folder).free + sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
    if needed > free:
        raise OSError(
            f"The run's model and checkpoints take at least {gibibytes(needed)}, and the disk of {folder} has "
            f"{gibibytes(free)} for them; free some, or choose another folder."
        )


def _write_whole(model: LanguageModel, folder: Path) -> None:
    with staged(folder) as scratch:
        model.save(scratch)


def _write(model: Decoder, weights: dict[str, Tensor], folder: Path, world: World) -> None:
    """Call for one weight after another, and write its pieces as they come."""
    coming: Iterator[Tensor] = iter(())

    def pieces(name: str) -> Iterator[Tensor]:
        nonlocal coming
        world.gather(name)
        coming = pieces_for_main(weights[name])
        return coming

    tensors = {name: LazyTensor(TensorSpec.of(weight), partial(pieces, name)) for name, weight in weights.items()}
    try:
        LazyCheckpoint(model.config.model_dump(mode="json"), tensors, model.tokenizer).write(folder)
    except OSError:
        deque(coming, maxlen=0)  # or the ranks that are sending would never hear of it
        world.gather("")
        raise
    world.gather("")


def _supply(weights: dict[str, Tensor], world: World) -> None:
    while name := world.gather("")[0]:
        deque(pieces_for_main(weights[name]), maxlen=0)
