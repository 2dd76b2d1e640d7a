"""The training loop."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from sparsegate.data import Batch, Corpus, batches, total_loss
from sparsegate.functional.losses import expert_counts
from sparsegate.layers import MoE, record_routes
from sparsegate.models.running import module_of
from sparsegate.parallel.world import World
from sparsegate.routes import describe_load
from sparsegate.training.checkpoint import CHECKPOINT_FILE, TrainState, load_checkpoint, save_checkpoint
from sparsegate.training.metrics import MetricsLog, Record, summarize_step
from sparsegate.training.saving import format_of_run, replace_model
from sparsegate.training.settings import Settings
from sparsegate.training.step import TrainStep

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """A run's state after a step. `record` is that step's line of metrics.jsonl; `valid_loss` is the latest one."""

    name: str
    steps: int
    record: Record
    valid_loss: float | None
    seconds_left: float | None


class Loop:
    """Takes a run from its last checkpoint, or from its start, to its last step. Every rank runs one."""

    def __init__(
        self, folder: Path, settings: Settings, corpus: Corpus, step: TrainStep, world: World, run_id: str | None
    ) -> None:
        self._folder, self._settings, self._corpus, self._step = folder, settings, corpus, step
        self._module, self._world, self._rows = module_of(step.model), world, settings.rows_on_a_rank(world.size)
        self._state, self._format = TrainState(), format_of_run(settings)
        self._with_frozen = bool(settings.freeze) and settings.from_model is None
        if (folder / CHECKPOINT_FILE).exists():
            self._state = load_checkpoint(folder, self._module, step.optimizer, with_frozen=self._with_frozen)
            # A run ends on a validation, which the step that Ctrl-C saved may not have logged.
            if settings.steps < self._state.step + (self._state.valid_step < self._state.step):
                raise ValueError(
                    f"steps={settings.steps}, but the run is already at step {self._state.step}; add more."
                )
            log.info("Resuming after step %d of %d.", self._state.step, settings.steps)
        self._saved_step, self._state.run_id = self._state.step, run_id

    def run(self, on_step: Callable[[Progress], None]) -> None:
        state, settings, world = self._state, self._settings, self._world
        first, warm_at = state.step + 1, 0.0
        if state.step:
            self._save_model()  # a kill may have come between the checkpoint and the model
        with ExitStack() as held, self._explaining_divergence(), _deferred_stop() as stop:
            world.on_main(lambda: self._open_log(held))
            baseline, stopping = {}, False
            if settings.from_model and not state.step:
                state.valid_loss = baseline["initial_valid_loss"] = self._validate()["valid_loss"]
                log.info("The validation loss before fine-tuning is %.4f.", state.valid_loss)
            for number in range(first, settings.steps + 1):
                record = self._train(number, timed=number > first) | (baseline if number == 1 else {})
                if settings.is_checkpoint(number):
                    record |= self._validate()
                    state.valid_step, state.valid_loss = number, record["valid_loss"]
                world.on_main(partial(self._log, record))

                now = time.perf_counter()
                warm_at = warm_at or now
                left = (now - warm_at) / (number - first) * (settings.steps - number) if number > first else None
                on_step(Progress(self._folder.name, settings.steps, record, state.valid_loss, left))

                stopping = any(world.gather(stop.is_set())) and number < settings.steps
                if "valid_loss" in record or stopping:
                    if "valid_loss" not in record:
                        self._validate()  # no checkpoint may replace a good one unchecked
                    state.metrics_bytes, state.metrics_digest = world.on_main(lambda: self._metrics.sync())
                    save_checkpoint(
                        self._folder, self._module, self._step.optimizer, state, with_frozen=self._with_frozen
                    )
                    self._saved_step = number
                    self._save_model()
                if stopping:
                    log.info("Stopped and saved after step %d; continue with --resume.", number)
                    break
        if stopping or any(world.gather(stop.is_set())):
            raise KeyboardInterrupt

    def _save_model(self) -> None:
        replace_model(self._step.model, self._folder, self._format)

    def _open_log(self, held: ExitStack) -> None:
        """Only the main rank has a log."""
        step, size, tensorboard = self._state.step, self._state.metrics_bytes, self._settings.tensorboard
        self._metrics = held.enter_context(closing(MetricsLog(self._folder, step, size, tensorboard=tensorboard)))

    def _log(self, record: Record) -> None:
        self._metrics.write(record)

    def _train(self, number: int, *, timed: bool) -> Record:
        state, settings, size = self._state, self._settings, self._rows
        start = time.perf_counter()
        state.step = number
        rows = self._corpus.rows_of_step(number - 1, settings.batch_size, settings.seed)
        micro_batches = [Batch.of(rows[i : i + size]) for i in range(0, len(rows), size)]
        learning_rate = settings.learning_rate_at(number)
        outcome = self._step(micro_batches[self._world.rank :: self._world.size], learning_rate)
        routing = summarize_step(self._step.balancer.metrics() if self._step.balancer else []) | self._traffic()
        seconds, tokens = time.perf_counter() - start, sum(batch.tokens for batch in micro_batches)

        state.tokens += tokens
        if timed:
            state.timed_tokens += tokens
            state.timed_seconds += seconds
        speed = state.timed_tokens / state.timed_seconds if state.timed_tokens else tokens / seconds
        schedule = {"learning_rate": learning_rate, "tokens": state.tokens, "tokens_per_second": speed}
        return {"step": number, **outcome._asdict(), **schedule, **routing}

    def _validate(self) -> Record:
        """Score the held-out rows with causal routing, and count where they are sent."""
        experts = [layer.config.num_experts for layer in self._module.modules() if isinstance(layer, MoE)]
        counts = [torch.zeros(count, dtype=torch.int64) for count in experts]
        nats = 0.0
        passes = list(batches(self._corpus.valid_rows(), self._rows * self._settings.context))
        for first in range(0, len(passes), self._world.size):
            is_idle = first + self._world.rank >= len(passes)
            batch = Batch.idle() if is_idle else passes[first + self._world.rank]
            with record_routes(self._module) if experts else nullcontext() as routes, self._step.autocast():
                loss = total_loss(self._step.model, batch)
            nats += 0 if is_idle else loss
            for total, track in zip(counts, routes.layers if routes else [], strict=True):
                total += expert_counts(track.picks.flatten(0, 1).long(), len(total)).cpu()
        nats, scored = sum(self._world.gather(nats)), sum(batch.scored for batch in passes)
        counts = [torch.stack(layer).sum(0) for layer in zip(*self._world.gather(counts), strict=True)]
        self._traffic()  # discarded, or it would count towards the next step
        # Weights can grow until each norm layer overflows and gives zeros, and the loss of those is finite.
        if not math.isfinite(nats + (weight_norm := self._step.weight_norm())):
            raise FloatingPointError(f"The validation loss is {nats / scored} and the weights' norm is {weight_norm}.")
        loads = [total.tolist() for total in counts]
        if not experts and self._step.balancer:  # another library's routers are counted in training only
            loads = [layer["load"] for layer in self._step.balancer.metrics()]
        return {"valid_loss": nats / scored} | ({"layers": list(map(describe_load, loads))} if loads else {})

    def _traffic(self) -> Record:
        """What each rank has done since the last call, if experts are spread over ranks."""
        sharding = self._step.sharding
        if sharding is None or sharding.expert_ranks == 1:
            return {}
        ranks = self._world.gather(sharding.take_traffic())
        return {"rank_load": [each.load for each in ranks], "rank_bytes_sent": [each.bytes_sent for each in ranks]}

    @contextmanager
    def _explaining_divergence(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:
            kept = f"The checkpoint of step {self._saved_step} is kept. " if self._saved_step else ""
            raise FloatingPointError(
                f"{self._folder} diverged at step {self._state.step}. {error} {kept}"
                "Start again in another folder with a lower learning_rate."
            ) from None


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event, so that the step can end and be saved. A second acts at once."""
    stop = threading.Event()
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: handler for kind in kinds if (handler := signal.getsignal(kind)) not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for kind, handler in before.items():
            signal.signal(kind, handler)

    def on_signal(*_: object) -> None:
        stop.set()
        restore()

    for kind in before:
        signal.signal(kind, on_signal)
    try:
        yield stop
    finally:
        restore()
