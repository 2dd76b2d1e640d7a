import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegate.kernels.paging import PAGE
from sparsegate.models import Engine
from sparsegate.models.engine.prefixes import PrefixCache, keys_of
from sparsegate.models.running import inference
from tests.models.builders import VOCAB, Opaque, assert_as_a_full_pass, decoder, finish, start

MIXERS = {"full": (None, None), "window": (70, 9), "hybrid": ("recurrent", None, 20), "recurrent": ("recurrent",)}
KINDS = pytest.mark.parametrize("mixers", MIXERS.values(), ids=MIXERS)


def tokens(count):
    return torch.randint(VOCAB, (count,)).tolist()


def page_bytes(model):
    return sum(torch.Size(spec.shape).numel() * spec.dtype.itemsize for spec in model.state_specs())


def alone(model, prompt, count, **sampling):
    request = start(engine := Engine(model), prompt, count, **sampling)
    finish(engine)
    return request


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*MIXERS, "opaque"])
def test_under_random_arrivals_aborts_and_shared_prefixes_each_request_gets_what_it_gets_alone(kind, seed):
    random, inner = Random(seed), decoder(mixers=MIXERS.get(kind, (None,)))
    model, budget = Opaque(inner) if kind == "opaque" else inner, [9, 14, 200][seed] * page_bytes(inner)
    engine = Engine(model, max_batch_tokens=random.choice([7, 64, 100]), cache_bytes=budget)
    stems, requests = [tokens(150), tokens(70)], []
    for _ in range(70):
        if random.random() < 0.2:
            stem = random.choice([*stems, *(each.prompt + each.ids for each, _ in requests)])
            prompt = stem[: random.choice([64, 128, 200, random.randint(1, 150)])] + tokens(
                random.choice([0, 0, 3, 40])
            )
            sampling = {
                "temperature": random.choice([0, 1]),
                "top_k": random.choice([0, 5]),
                "seed": random.randrange(9),
            }
            requests.append((start(engine, prompt, random.randint(1, 30), **sampling), sampling))
        if requests and random.random() < 0.05:
            engine.abort(random.choice(requests)[0])
        if requests and random.random() < 0.1:
            random.choice(requests)[0].paused ^= True
        engine.step()
        assert engine.cache.nbytes <= budget
    for request, _ in requests:
        request.paused = False
    finish(engine)

    for request, sampling in requests:
        assert request.finish_reason == "abort" or len(request.ids) == request.max_new_tokens
        if request.ids:
            assert request.ids == alone(model, request.prompt, len(request.ids), **sampling).ids
            assert_as_a_full_pass(model, request)
    engine.clear_prefixes()
    assert engine.cache.nbytes == 0


def test_a_long_prompt_is_read_in_chunks_while_others_decode():
    engine = Engine(decoder(), max_batch_tokens=20)
    short = start(engine, 3, 50)
    engine.step()
    long = start(engine, 100)
    assert [engine.step() for _ in range(6)] == [[short, long]] * 6
    assert (len(short.ids), len(long.ids)) == (7, 1)


@KINDS
def test_a_later_turn_reads_only_what_is_new(mixers):
    engine = Engine(model := decoder(mixers=mixers))
    first = start(engine, 150, 60)
    finish(engine)
    start(engine, 90)  # another client's
    finish(engine)
    second = start(engine, first.prompt + first.ids + tokens(5))
    finish(engine)
    assert second.speed.prefill_tokens == 6
    assert_as_a_full_pass(model, second)


@KINDS
def test_a_turn_that_changes_the_end_of_the_last_prompt_goes_on_from_a_snapshot(mixers):
    engine = Engine(model := decoder(mixers=mixers))
    first = start(engine, 4 * PAGE + 30, 200)
    finish(engine)
    second = start(engine, [*first.prompt[:-1], (first.prompt[-1] + 1) % VOCAB])
    finish(engine)
    assert second.speed.prefill_tokens == (30 if "recurrent" in mixers else 1)
    assert_as_a_full_pass(model, second)


def test_a_shared_system_prompt_gets_a_snapshot_where_prompts_part():
    engine, system = Engine(model := decoder(mixers=MIXERS["hybrid"])), tokens(2 * PAGE + 5)
    for opening in range(3):
        request = start(engine, [*system, opening, *tokens(199)])
        finish(engine)
    assert request.speed.prefill_tokens == 205
    assert_as_a_full_pass(model, request)


@KINDS
@pytest.mark.parametrize("length", [PAGE, 100])
def test_a_repeated_prompt_is_not_read_again_and_gets_the_same_bits(mixers, length):
    engine, prompt = Engine(decoder(mixers=mixers).bfloat16()), tokens(length)
    first = start(engine, prompt)
    finish(engine)
    again = start(engine, prompt)
    finish(engine)
    assert (again.logprobs, again.speed.prefill_tokens) == (first.logprobs, 0)


@pytest.mark.parametrize(("mixers", "most"), [((None, None), 10), ((100, 100), 4), (("recurrent",), 2)])
def test_state_grows_with_use_and_a_window_bounds_it(mixers, most):
    engine, sizes = Engine(model := decoder(mixers=mixers)), []
    request = start(engine, 1, 10 * PAGE)
    while engine.step():
        engine.clear_prefixes()
        sizes.append(engine.cache.nbytes / page_bytes(model))
    assert (sizes[0], sizes[-1]) == (1, 0)
    assert most - 1 <= max(sizes) <= most
    assert_as_a_full_pass(model, request)


def test_the_prefix_cache_keeps_to_its_share_of_the_memory():
    model = decoder()
    engine = Engine(model, cache_bytes=16 * page_bytes(model))
    for _ in range(6):
        start(engine, 2 * PAGE)
        finish(engine)
    assert 0 < engine.cache.nbytes <= 4 * page_bytes(model)


def test_a_request_that_cannot_fit_or_meets_nan_fails_alone():
    model = decoder()
    with torch.no_grad():
        model.embedding[7] = torch.nan
    engine = Engine(model, cache_bytes=3 * page_bytes(model))
    large, good, bad = (start(engine, prompt, logit_bias={7: -torch.inf}) for prompt in ([1] * 200, [1, 2], [1, 7]))
    finish(engine)
    assert [each.finish_reason for each in (large, good, bad)] == ["error", "length", "error"]
    assert "200 tokens does not fit" in str(large.error)
    assert "not finite" in str(bad.error)
    assert_as_a_full_pass(model, good)


@pytest.mark.parametrize("kind", ["full", "hybrid", "opaque"])
def test_an_interrupt_at_any_line_loses_nothing(kind):
    inner = decoder(mixers=MIXERS.get(kind, (None,)))
    model, random, stem = Opaque(inner) if kind == "opaque" else inner, Random(0), tokens(PAGE - 2)
    engine, countdown = Engine(model), [0]

    def interrupt(frame, event, _):
        if "sparsegate/models/engine" not in frame.f_code.co_filename:
            return None
        countdown[0] -= event == "line" and frame.f_code.co_name not in ("step", "_step", "_attributes", "fingerprint")
        if not countdown[0]:
            raise KeyboardInterrupt
        return interrupt

    for _ in range(15):
        requests, tracer = [start(engine, stem + tokens(count), 4) for count in (0, 1)], sys.gettrace()
        while not all(each.finish_reason for each in requests):
            countdown[0] = int(2 ** random.uniform(1, 14))
            try:
                sys.settrace(interrupt)
                engine.step()
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
        for request in requests:
            assert len(request.ids) == 4
            assert_as_a_full_pass(model, request)
    engine.step()
    engine.clear_prefixes()
    assert engine.cache.nbytes == 0


def test_threads_share_a_model_in_train_mode_and_leave_its_modes_alone():
    model = decoder(moe={"router": "noisy"}).train()
    model.blocks[1].eval()
    modes, prompts = [each.training for each in model.modules()], [torch.randint(VOCAB, (2, 3 + i)) for i in range(12)]
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda ids: model.generate(ids, 10), prompts))
    assert [each.training for each in model.modules()] == modes
    for whole in got:
        assert torch.equal(model.eval()(whole)[:, -11:-1].argmax(-1), whole[:, -10:])


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ([], 1, "empty"),
        ([0] * 1281, 1, "1281 tokens"),
        ([1, 50], 1, "id 50"),
        ([-1], 1, "id -1"),
        ([1], -1, "negative"),
    ],
)
def test_a_bad_request_is_refused_before_it_joins(prompt, count, message):
    with pytest.raises((ValueError, IndexError), match=message):
        (engine := Engine(decoder())).add(prompt, count)
    assert engine.step() == []


def test_a_prompt_that_can_never_fit_holds_up_nobody_and_evicts_nothing():
    model = decoder()
    engine = Engine(model, cache_bytes=8 * page_bytes(model))
    waiting, running = start(engine, 3), start(engine, 3, 100)
    engine.step()
    waiting.paused = True
    large, small = start(engine, 1000), start(engine, 3, 1)
    engine.step()
    assert [each.finish_reason for each in (running, large, small)] == [None, "error", "length"]
    assert waiting.computed == 3


def test_a_window_reads_a_long_prompt_in_chunks_that_fit():
    model = decoder(mixers=(9, 9))
    request = start(engine := Engine(model, cache_bytes=3 * page_bytes(model)), 1000)
    finish(engine)
    assert_as_a_full_pass(model, request)


def test_requests_past_the_batch_size_wait_for_their_turn():
    engine = Engine(decoder(), max_batch_size=2)
    first, second, third = (start(engine, 3, count) for count in (1, 3, 1))
    assert [engine.step() for _ in range(4)] == [[first, second], [second, third], [second], []]


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), max_size=8), st.sampled_from([1, PAGE - 2]), st.integers(0, 9))
def test_the_prefix_cache_finds_the_longest_match_among_what_it_has_not_evicted(endings, stem, limit):
    def shared(sequence):
        return max(count for count in range(len(prompt) + 1) if sequence[:count] == prompt[:count])

    cache, (prompt, *earlier) = PrefixCache(), [[7] * stem + ending for ending in [*endings, []]]
    for sequence in earlier:
        for key in reversed(keys_of(sequence)):
            cache.put(key, 0, torch.zeros(1, dtype=torch.uint8))
    cache.trim(limit)
    assert len(cache.entries) <= limit
    kept = [each for each in earlier if (keys_of(each)[-1], 0) in cache.entries]
    longest, _ = next(cache.matches(keys_of(prompt)), (0, None))
    assert max(map(shared, kept), default=0) <= longest
    assert longest <= max(map(shared, earlier), default=0)


def test_an_interrupt_while_the_modes_are_restored_leaves_none_in_eval():
    class Interrupted(torch.nn.Module):
        def __setattr__(self, name, value):
            if name == "training" and value and interrupts:
                raise interrupts.pop()
            super().__setattr__(name, value)

    interrupts, model = [KeyboardInterrupt], torch.nn.Sequential(Interrupted(), torch.nn.Dropout())
    with pytest.raises(KeyboardInterrupt), inference(model):
        assert not model[1].training
    assert all(each.training for each in model.modules())
