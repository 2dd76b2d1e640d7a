"""A run from end to end: its folder, its data, its model, the loop and the summary."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from sparsegate import functional
from sparsegate.models import Tokenizer, stream_text
from sparsegate.models.running import choose_device, device_of, tokenizer_of
from sparsegate.training import setup
from sparsegate.training.checkpoint import CHECKPOINT_FILE
from sparsegate.training.corpus import Corpus
from sparsegate.training.folders import RUN_FILE, claim
from sparsegate.training.loop import Loop, Progress
from sparsegate.training.metrics import TENSORBOARD_FOLDER, final_mean, read_records, require_tensorboard
from sparsegate.training.plan import Plan
from sparsegate.training.settings import Settings
from sparsegate.training.step import TrainStep
from sparsegate.training.text import Paths, as_paths, check_paths, find_files, standard_library, without_copies
from sparsegate.training.tokens import train_tokenizer

log = logging.getLogger(__name__)

TOKENS_FOLDER = "tokens"
PLOT_FILE = "training.png"

_RESULTS = "*.safetensors"
_SAMPLE_TOKENS = 96
_SAMPLE_CANDIDATES = 32
_MANY_EPOCHS = 4


@dataclass(frozen=True)
class RunResult:
    """A finished run.

    Attributes:
        train_loss: the mean over the last tenth of the steps.
        initial_valid_loss: that of the model that a fine-tuning run started from.
        tokens_per_second: of the training steps alone, without validation and checkpoints.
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

    Args:
        data: text files, folders or JSON Lines. If empty, the source of Python's standard library.
        settings: fields of `Settings`.
        resume: continue the run in `out`, if there is one. Its data and settings need not be given again.
        on_step: called after every step.
        tokens: the folder for the tokenised data, if several runs are to share one.
    """
    folder, plan = Path(out), Plan.of(data, settings)
    with claim(folder, RUN_FILE, _RESULTS, resume=resume):
        if resume and (folder / RUN_FILE).exists():
            plan = _continued(folder, plan)
        else:
            for leftover in (TOKENS_FOLDER, TENSORBOARD_FOLDER):
                shutil.rmtree(folder / leftover, ignore_errors=True)
        chosen = Settings.of(plan.settings)
        tokens = tokens or folder / TOKENS_FOLDER
        check_surroundings(chosen)
        if not (folder / CHECKPOINT_FILE).exists():
            plan.write(folder / RUN_FILE)

        if chosen.from_model is None:
            prepare_tokens(tokens, plan.data, chosen)
            step = setup.new_model(chosen, Tokenizer.load(tokens))
        else:
            if not Corpus.exists(tokens):
                check_paths(as_paths(plan.data))  # before a download that may take minutes
            step, chosen = setup.pretrained_model(chosen, fit_context="context" not in plan.settings)
            prepare_tokens(tokens, plan.data, chosen, tokenizer_of(step.model))
        corpus = Corpus(tokens, chosen.valid_tokens)
        if (epochs := chosen.steps * chosen.batch_size / corpus.train_rows) > _MANY_EPOCHS:
            log.warning("The run reads its data %.0f times over, so it may learn it by heart.", epochs)

        loop = Loop(folder, chosen, corpus, step)
        Plan(data=plan.data, settings=chosen.stated()).write(folder / RUN_FILE)
        loop.run(on_step)
        return _summarize(folder, chosen, step, corpus)


def check_surroundings(settings: Settings) -> None:
    """Refuse what this machine cannot run, before any work."""
    choose_device(settings.device)
    if settings.tensorboard:
        require_tensorboard()
    if settings.from_model is None:
        setup.check_new_model_fits(settings, settings.decoder_config(settings.vocab_size, settings.context))


def prepare_tokens(folder: Path, data: Paths, settings: Settings, tokenizer: Tokenizer | None = None) -> None:
    """Tokenise the data into `folder`, unless that is done."""
    if Corpus.exists(folder):
        return
    files = without_copies(find_files(as_paths(data))) if data else standard_library()
    source = f"{len(files):,} file(s)" if data else "Python's standard library"
    log.info("Tokenising %s, %.1f MB.", source, sum(file.stat().st_size for file in files) / 1e6)
    if tokenizer is None:
        given = settings.tokenizer
        tokenizer = Tokenizer.load(Path(given)) if given else train_tokenizer(files, settings.vocab_size)
    Corpus.write(folder, files, tokenizer, settings.context)


def _continued(folder: Path, asked: Plan) -> Plan:
    """Lay what is asked now over the run's own plan, and refuse what would make it another run."""
    stored = Plan.read(folder / RUN_FILE)
    plan, has_weights = stored.under(asked), any(folder.glob(_RESULTS))
    if has_weights and not (folder / CHECKPOINT_FILE).exists():
        raise FileNotFoundError(f"{folder} has no {CHECKPOINT_FILE} to resume from; train its model on with --from.")
    if has_weights or Corpus.exists(folder / TOKENS_FOLDER):
        plan.check_same_data(stored, folder)
        Settings.of(plan.settings).check_continues(Settings.of(stored.settings), folder)
    return plan


def _opening(row: list[int]) -> list[int]:
    """Return a conversation up to its first reply, or the first words of a text."""
    return [~token for token in takewhile(lambda token: token < 0, row)] or row[:8]


def _summarize(folder: Path, settings: Settings, step: TrainStep, corpus: Corpus) -> RunResult:
    from sparsegate.training.plots import plot_run  # Matplotlib takes a second to import

    records, model, device = read_records(folder), step.model, device_of(step.model)
    plot_run(records, folder / PLOT_FILE)
    openings = (_opening(row.tolist())[: model.max_length // 2] for row in corpus.valid_rows()[:_SAMPLE_CANDIDATES])
    # The wordiest, so that the sample does not start inside a table of numbers.
    prompt = max(map(tokenizer_of(model).decode, openings), key=lambda text: sum(map(str.isalpha, text)))
    with step.autocast():
        sample = "".join(stream_text(model, prompt, _SAMPLE_TOKENS, 0.8, top_p=0.95, seed=settings.seed, chat=False))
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
        sample=prompt + sample,
    )
