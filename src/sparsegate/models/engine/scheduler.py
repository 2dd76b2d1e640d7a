"""The engine: which requests run in each pass, and with how many tokens."""

import operator
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from sparsegate.models.decoder import Decoder
from sparsegate.models.engine.cache import PagedCache
from sparsegate.models.engine.detokenizer import Detokenizer
from sparsegate.models.engine.fallback import Fallback
from sparsegate.models.engine.guards import Guard
from sparsegate.models.engine.request import Request
from sparsegate.models.engine.runner import DecoderRunner, Scheduled
from sparsegate.models.engine.sampling import Sampling
from sparsegate.models.interface import LanguageModel
from sparsegate.models.running import device_of, tokenizer_of

_POLL_SECONDS = 0.001
_TOO_LONG = "The state of {:,} tokens does not fit in memory; give a shorter prompt, or free some memory."


class Engine:
    """Generates for many requests at once, which join and leave at any step. Any thread may call any method.

    Args:
        max_batch_tokens: the most that one pass reads. A longer prompt is read in chunks, beside the others' decoding.
        max_batch_size: the most requests in one pass. Later ones wait for their turn.
        cache_bytes: the most that the requests' state may take; by default 90% of the free memory. Up to a quarter of
            it keeps prefixes for later requests. If it runs short, the newest requests wait, and are read again.

    Attributes:
        frozen: set this to promise that nothing will change the model, which saves checking it before each step.
    """

    _shared: ClassVar["weakref.WeakKeyDictionary[Any, Engine]"] = weakref.WeakKeyDictionary()

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_batch_tokens: int = 2048,
        max_batch_size: int = 256,
        cache_bytes: int | None = None,
    ) -> None:
        if min(max_batch_tokens, max_batch_size) < 1:
            raise ValueError(f"{max_batch_tokens=} and {max_batch_size=} leave no space for a token; choose 1 or more.")
        if not isinstance(model, Decoder):  # its requests share a pass only if they begin in the same one
            max_batch_tokens = max_batch_size = sys.maxsize
        self._model: Callable[[], Any] = lambda: model
        self._max_batch_tokens, self._max_batch_size = max_batch_tokens, max_batch_size
        self._budget, self._lock = cache_bytes, threading.Lock()
        self._arrivals, self._requests = deque[Request](), list[Request]()
        self.frozen = False
        self._fingerprint: object = None
        self._guard: Guard | None = None
        self.cache: PagedCache | Fallback
        self.runner: DecoderRunner | Fallback
        self.cache = self.runner = Fallback(model)  # until the first step has looked at the model

    @classmethod
    def of(cls, model: LanguageModel) -> "Engine":
        """The model's own engine, which `generate` and the streams use. It goes when the model does."""
        if model not in cls._shared:
            engine = cls(model)
            engine._model = weakref.ref(model)
            cls._shared.setdefault(model, engine)
        return cls._shared[model]

    def add(
        self,
        prompt: Iterable[int],
        max_new_tokens: int = 64,
        sampling: Sampling | None = None,
        *,
        end_ids: Sequence[int] | None = None,
        continues_text: bool = True,
        repeat: int = 0,
        paused: bool = False,
    ) -> Request:
        """Check a request, and queue it for the next step.

        Args:
            sampling: by default greedy, under the model's generation config.
            end_ids: the tokens that end the reply; by default the tokenizer's.
            continues_text: whether the reply's text goes on from the prompt's, and so may begin with a space.
            repeat: which of several samples of this prompt it is. Each draws other random numbers from the seed.
        """
        model, prompt = self._model(), list(map(operator.index, prompt))
        tokenizer = model.tokenizer
        sampling = sampling or Sampling.of(tokenizer.sampling if tokenizer else {})
        _check(model, prompt, max_new_tokens)
        detokenizer = Detokenizer(tokenizer_of(model), sampling.stop) if tokenizer or sampling.stop else None
        request = Request(
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            max_length=model.max_length,
            sampling=sampling,
            end_ids=(tokenizer.end_ids if tokenizer else ()) if end_ids is None else end_ids,
            words=sampling.words(prompt, repeat),
            detokenizer=detokenizer.continuing(prompt) if detokenizer and continues_text else detokenizer,
            paused=paused,
        )
        self._arrivals.append(request)
        return request

    def abort(self, *requests: Request) -> None:
        """End requests. Their memory comes back at once or, if a step is running, at its end."""
        for request in requests:
            request.end("abort")
        if not self._lock.locked():
            with self._lock:
                self._release_finished()

    def step(self) -> list[Request]:
        """Run one pass. Gives the requests that took part, and so nothing once all have finished or are paused."""
        return self._step(check=True)

    def run(self, requests: Sequence[Request], tokens: int = sys.maxsize) -> None:
        """Step until each request has ended or has so many tokens, and then pause them.

        Those that other threads wait for meanwhile share the passes.
        """
        try:
            for request in requests:
                request.paused = False
            check = True  # after that, no code of the caller's can have changed the model
            for request in requests:
                while len(request.outputs) < tokens and not request.finish_reason:
                    # Another thread's step serves these too. Queueing for the lock could outlast the reply.
                    if self._lock.locked():
                        time.sleep(_POLL_SECONDS)
                    else:
                        self._step(check)
                        check = False
        finally:
            for request in requests:
                request.paused = True

    def clear_prefixes(self) -> None:
        """Free the state that is kept for later requests."""
        with self._lock:
            self.cache.clear()

    def _step(self, check: bool) -> list[Request]:
        with self._lock:
            started, model = time.perf_counter(), self._model()
            try:
                if (check and not self.frozen) or self._arrivals or not self._guard:
                    self._refresh(model)
                scheduled, served = self._schedule()
                if scheduled:
                    self._run(model, scheduled, started)
            except BaseException:  # their state may be half written, so they are read again
                for request in self._requests:
                    if not request.paused:
                        request.computed, request.state = 0, None
                raise
            self._release_finished()
            return served + [request for request, _ in scheduled]

    def _refresh(self, model: Any) -> None:
        """Take the arrivals in. If the model has changed, drop all that was computed with it."""
        while self._arrivals:
            self._guard = None
            if self._arrivals[0] not in self._requests[-1:]:  # unless an interrupt fell between these two lines
                self._requests.append(self._arrivals[0])
            self._arrivals.popleft()
        if not self._requests or (self._guard and self._guard.holds()):
            return
        self._guard, guard = None, Guard(model)
        if (found := guard.fingerprint(model)) != self._fingerprint:
            self._fingerprint = None
            for request in self._requests:
                request.computed, request.state = 0, None
            if isinstance(model, Decoder):
                self.cache = PagedCache(model.state_specs(), device_of(model), self._budget)
                self.runner = DecoderRunner(model, self.cache)
            else:
                self.cache = self.runner = Fallback(model)
        self._fingerprint, self._guard = found, guard

    def _schedule(self) -> tuple[Scheduled, list[Request]]:
        """The next pass, and the requests that needed none. Decoding goes first, then prefill in order of arrival."""
        ready = [request for request in self._requests if not (request.paused or request.finish_reason)]
        if len(ready) > self._max_batch_size and not self.runner.is_observed():  # a recording needs its whole batch
            del ready[self._max_batch_size :]
        budget, scheduled, served = self._max_batch_tokens, list[tuple[Request, int]](), []
        for request in sorted(ready, key=lambda request: request.unread > 1):
            if request.state is None:
                logits = self.cache.admit(request, reuse=not self.runner.is_observed())
                if logits is not None:
                    request.sample(logits[None], 0)
                    served.append(request)
                    continue
            count = min(request.unread, budget)
            if count > 1 and self.runner.is_observed():  # a recording of routes needs rows of one length
                count = min(count, max(self._max_batch_tokens // len(ready), 1))
            if granted := self._reserve(request, count, scheduled):
                scheduled.append((request, granted))
                if not (budget := budget - granted):
                    break
            elif granted == 0 and scheduled:
                break
            else:
                request.end("error", MemoryError(_TOO_LONG.format(request.computed + request.unread)))
                served.append(request)
        return scheduled, served

    def _reserve(self, request: Request, count: int, scheduled: Scheduled) -> int | None:
        """If memory is short, preempt others: the paused ones first, and then the newest."""
        while (granted := self.cache.reserve(request, count)) == 0:
            spared = {request, *(each for each, _ in scheduled)}
            others = [each for each in reversed(self._requests) if each.state is not None and each not in spared]
            if not others:
                break
            self._release(max(others, key=lambda each: each.paused))
        return granted

    def _run(self, model: Any, scheduled: Scheduled, started: float) -> None:
        is_decoding = [bool(request.outputs) for request, _ in scheduled]
        logits, chosen = self.runner.run(model, scheduled)
        for row, (request, count) in enumerate(scheduled):
            self.cache.advance(request, count, logits, row)
            if not request.unread:
                request.sample(logits, row, chosen[row] if chosen else None)
        seconds = (time.perf_counter() - started) / sum(count for _, count in scheduled)
        for (request, count), decoding in zip(scheduled, is_decoding, strict=True):
            if decoding:
                request.speed.decode_tokens += request.unread == 1  # not while it is read again
                request.speed.decode_seconds += seconds * count
            else:
                request.speed.prefill_tokens += count
                request.speed.prefill_seconds += seconds * count

    def _release_finished(self) -> None:
        if finished := {request: None for request in self._requests if request.finish_reason}:  # a set, in order
            for request in finished:
                self._release(request)
            self._requests = [request for request in self._requests if request not in finished]
            if not self._requests:
                self._guard = None

    def _release(self, request: Request) -> None:
        try:
            if request.state is not None:
                self.cache.release(request)
        finally:
            request.computed, request.state = 0, None


def _check(model: LanguageModel, prompt: list[int], max_new_tokens: int) -> None:
    if not prompt:
        raise ValueError("A prompt is empty; give at least one token.")
    if len(prompt) > model.max_length:
        raise ValueError(f"The prompt has {len(prompt)} tokens, but the model reads {model.max_length}; shorten it.")
    for token in min(prompt), max(prompt):
        if not 0 <= token < model.vocab_size:
            raise IndexError(f"the id {token} is not in the vocabulary; use 0 to {model.vocab_size - 1}.")
    if max_new_tokens < 0:
        raise ValueError(f"max_new_tokens={max_new_tokens} is negative; choose 0 or more.")
