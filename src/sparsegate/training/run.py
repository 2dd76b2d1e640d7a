"""A run from end to end: its folder, its data, its model, the loop and the summary.

Every rank runs all of this. The main rank alone holds the folder, and writes all in it but the checkpoint's shards.
"""

import logging
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from sparsegate.checkpoints import Source
from sparsegate.data import (
    Corpus,
    Paths,
    as_paths,
    check_paths,
    find_files,
    read_documents,
    standard_library,
    train_tokenizer,
    without_copies,
)
from sparsegate.models import Tokenizer
from sparsegate.models.running import choose_device, tokenizer_of
from sparsegate.models.tokenizer_files import TOKENIZER_FILE
from sparsegate.parallel.world import World
from sparsegate.training import setup
from sparsegate.training.checkpoint import CHECKPOINT_FILE, began_in_transformers, check_checkpoint, seed_rank
from sparsegate.training.folders import (
    RESULTS,
    RUN_FILE,
    TOKENS_FOLDER,
    RunSpec,
    checked_base,
    checked_tokens,
    claim,
    continued,
)
from sparsegate.training.loop import Loop, Progress
from sparsegate.training.metrics import TENSORBOARD_FOLDER, require_tensorboard
from sparsegate.training.saving import check_disk_space
from sparsegate.training.settings import Launch, Settings
from sparsegate.training.step import TrainStep
from sparsegate.training.summary import RunResult, summarize

log = logging.getLogger(__name__)

_MANY_EPOCHS = 4


def train(
    data: Paths,
    out: str | PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    on_step: Callable[[Progress], None] = lambda progress: None,
    tokens: Path | None = None,
) -> RunResult:
    """Train or fine-tune a language model. `out` becomes a folder that `sparsegate.load` reads.

    Under torchrun every process calls this, and they train one model.

    Args:
        data: files or folders of data. If empty, the source of Python's standard library.
        settings: fields of `Settings`.
        resume: continue the run in `out`, if there is one. Its data and settings need not be given again.
        on_step: called after every step, on every rank.
        tokens: the folder for the tokenised data, if several runs are to share one.
    """
    folder, asked = Path(out), RunSpec.of(data, settings)
    way_out = "Start again with --resume to go on from the last checkpoint."
    with World.joined(Launch.among(asked.settings).timeout, way_out) as world, ExitStack() as held:

        def enter() -> RunSpec:
            held.enter_context(claim(folder, RUN_FILE, RESULTS, resume=resume))
            if resume and (folder / RUN_FILE).exists():
                return continued(folder, asked)
            for leftover in (TOKENS_FOLDER, TENSORBOARD_FOLDER):
                shutil.rmtree(folder / leftover, ignore_errors=True)
            return asked

        spec = world.on_main(enter)
        _check_shared(folder, world)
        with world.without_timeout():
            world.on_main(lambda: check_checkpoint(folder, spec.id))
            spec, step, corpus = _prepare(folder, spec, tokens or folder / TOKENS_FOLDER, world)
            chosen = Settings.of(asked.settings | spec.settings)
            loop = world.on_all(lambda: Loop(folder, chosen, corpus, step, world, spec.id))
        world.on_main(lambda: check_disk_space(folder, step.model, chosen))
        world.on_main(lambda: spec.write(folder / RUN_FILE))
        loop.run(on_step)
        return summarize(folder, chosen, step, corpus, world)


def check_environment(settings: Settings) -> None:
    """Refuse what these processes cannot run, before any work."""
    World().take_device(choose_device(settings.device))
    if settings.tensorboard:
        require_tensorboard()
    if settings.from_model is None:
        setup.check_new_model(settings, settings.decoder_config(settings.vocab_size, settings.context))


def prepare_tokens(folder: Path, data: Paths, settings: Settings, tokenizer: Tokenizer | None = None) -> None:
    """Tokenise the data into `folder`, unless that is done."""
    if Corpus.exists(folder):
        return
    files = without_copies(find_files(data, settings.column)) if data else standard_library()
    source = f"{len(files):,} file(s)" if data else "Python's standard library"
    log.info("Tokenising %s, %.1f MB.", source, sum(file.stat().st_size for file in files) / 1e6)
    if tokenizer is None and settings.tokenizer:
        # Without its model's files, whose tokenizer class transformers overrules in an export of another family.
        tokenizer = replace(Tokenizer.load(Path(settings.tokenizer)), files=None)
    tokenizer = tokenizer or train_tokenizer(files, settings.vocab_size, settings.column)
    Corpus.write(folder, read_documents(files, settings.column), tokenizer, settings.context, settings.valid_tokens)


def _prepare(folder: Path, spec: RunSpec, tokens: Path, world: World) -> tuple[RunSpec, TrainStep, Corpus]:
    """The spec comes back complete: with every setting, an id and digests."""
    chosen = Settings.of(spec.settings)
    world.on_all(lambda: check_environment(chosen))
    has_begun = world.on_main(lambda: bool(spec.digests) or (folder / CHECKPOINT_FILE).exists())
    world.on_main(lambda: None if has_begun else spec.write(folder / RUN_FILE))

    def tokenize(tokenizer: Tokenizer | None) -> dict[str, str]:
        return checked_tokens(tokens, lambda: prepare_tokens(tokens, spec.data, chosen, tokenizer), spec.digests)

    if (name := chosen.from_model) is None:
        # With no digests to hold a new tokenizer to, the model's own is the only safe one.
        is_unproven = not spec.digests and (folder / TOKENIZER_FILE).exists()
        digests = world.on_main(lambda: tokenize(Tokenizer.load(folder) if is_unproven else None))
        step = setup.new_model(chosen, world.on_all(lambda: Tokenizer.load(tokens)), world)
    else:
        # Before a download that may take minutes.
        world.on_main(lambda: None if Corpus.exists(tokens) else check_paths(as_paths(spec.data)))
        base, in_transformers = world.on_all(lambda: (Source(name), began_in_transformers(folder)))
        step, chosen = setup.pretrained_model(
            base, chosen, world, fit_context="context" not in spec.settings, in_transformers=in_transformers
        )
        digests = world.on_main(lambda: checked_base(base, spec.digests) | tokenize(tokenizer_of(step.model)))
        step.model.tokenizer = tokenizer_of(step.model).with_end_ids(world.on_all(lambda: Corpus.end_ids(tokens)))
    seed_rank(chosen.seed, world.rank)

    corpus = world.on_all(lambda: Corpus(tokens, chosen.valid_tokens, tokenizer_of(step.model).vocab_size))
    if (epochs := chosen.steps * chosen.batch_size / corpus.train_rows) > _MANY_EPOCHS:
        log.warning("The run reads its data %.0f times over, so it may learn it by heart.", epochs)
    run_id = world.on_main(lambda: spec.id or uuid.uuid4().hex)
    return RunSpec(data=spec.data, settings=chosen.stated(), id=run_id, digests=digests), step, corpus


def _check_shared(folder: Path, world: World) -> None:
    """Refuse a folder that is not the same one on every rank."""
    if world.size == 1:
        return
    mark = folder / world.on_main(lambda: f".{uuid.uuid4().hex}")
    world.on_main(mark.touch)
    seen = world.gather(mark.exists())
    world.on_main(mark.unlink)
    if not all(seen):
        raise FileNotFoundError(
            f"Rank {seen.index(False)} does not see the folder that rank 0 writes to; "
            "give every rank the same --out, on a file system that all machines share."
        )
