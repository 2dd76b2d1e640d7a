import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sparsegate import functional
from sparsegate.kernels.cpu.recording import Recording
from sparsegate.layers import MoEConfig, record_routes
from sparsegate.models import Decoder, DecoderConfig

GRANITE = {"embedding_scale": 12, "attention_scale": 0.1, "residual_scale": 0.22, "logit_divisor": 6}
FAMILIES = {
    "mixtral": ({}, {}),
    "granite": (GRANITE | {"tie_embeddings": True}, {}),
    "qwen2": (
        {"qkv_bias": True, "dense_layers": (0,)},
        {"shared_experts": 1, "shared_gate": True, "renormalize": False},
    ),
    "qwen3": ({"qk_norm": "head"}, {"routed_scale": 2.5}),
    "olmoe": ({"qk_norm": "all"}, {}),
    "deepseek-v3": ({}, {"score": "sigmoid", "selection_bias": True, "num_groups": 3, "top_groups": 2}),
    "noisy": ({}, {"router": "noisy"}),
    "sinkhorn": ({}, {"router": "sinkhorn"}),
}


def decoder(settings=None, moe=None, width=32):
    moe = MoEConfig(d_model=width, d_expert=width, num_experts=6, **{"top_k": 3} | (moe or {}))
    sizes = {"vocab_size": 50, "max_length": 700, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
    model = Decoder(DecoderConfig(**sizes, d_model=width, d_ff=width, moe=moe, **settings or {})).eval()
    for weight in model.parameters():
        if weight.dim() == 1:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
        elif not weight.any():
            torch.nn.init.normal_(weight)
    return model


def decode(model, ids, cache):
    return torch.stack([model.next_logits(token, cache)[0] for token in ids.split(1, dim=1)], 1)


def in_python(model):
    twin = copy.deepcopy(model)
    twin.register_forward_hook(lambda *_: None)
    return twin


@pytest.fixture
def replays(monkeypatch):
    """What each replay gave."""
    results, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *given: results.append(replay(*given)) or results[-1])
    return results


def started(model, sequences=2, length=12, read=4):
    """Ids, the logits of a full pass, and a cache whose last token was a step."""
    ids = torch.randint(50, (sequences, length))
    _, cache = model.next_logits(ids[:, : read - 1])
    model.next_logits(ids[:, read - 1 : read], cache)
    return ids[:, read:], model(ids)[:, read:].detach(), cache


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_replays_and_gives_the_logits_of_a_full_pass(family, sequences):
    model = decoder(*FAMILIES[family])
    ids, expected, cache = started(model, sequences)
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=1e-4, atol=1e-5)
    assert cache.stepper.recording


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_rehearses_each_part_of_a_prompt(family, replays, monkeypatch):
    monkeypatch.setattr("sparsegate.models.decoder._PASS_TOKENS", 150)
    model, ids = decoder(*FAMILIES[family]), torch.randint(50, (3, 100))
    logits, _ = model.next_logits(ids)
    assert len(replays) == 2
    assert logits is replays[-1]
    torch.testing.assert_close(logits, model(ids)[:, -1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("moe", [{"selection_bias": True}, {"router": "hash", "top_k": 1}])
def test_a_rehearsal_that_meets_torch_leaves_no_trace(moe, replays):
    model, ids = decoder(moe=moe), torch.randint(50, (2, 40))
    assert torch.equal(model.next_logits(ids)[0], in_python(model).next_logits(ids)[0])
    assert not replays


def test_an_interrupt_that_skips_a_pop_leaves_no_dispatch_mode(monkeypatch):
    model, ids = decoder(), torch.randint(50, (1, 5))

    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr("sparsegate.kernels.cpu.recording._Recorder.__exit__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.next_logits(ids)
    assert not torch._C._len_torch_dispatch_stack()
    torch.testing.assert_close(model.next_logits(ids)[0], model(ids)[:, -1], rtol=1e-4, atol=1e-5)


def test_a_bad_token_in_a_prompt_is_named():
    model = decoder()
    cache = model.new_cache(1)
    with pytest.raises(IndexError, match="the id 50 is not in the vocabulary"):
        model.next_logits(torch.tensor([[1, 50, 2]]), cache)
    assert cache.lengths == [0]


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_narrow_weights_replay_what_they_compute_eagerly(precision):
    model = decoder(*FAMILIES["qwen2"], width=256)

    def narrow(name, weight):
        if precision == "bfloat16" or weight.dim() == 1 or name.endswith(("router.weight", "shared_gate")):
            return weight.bfloat16()
        return functional.quantize(weight, precision)

    model = Decoder.of_weights(model.config, {k: narrow(k, v) for k, v in model.state_dict().items()}, None, "test")
    ids, _, cache = started(model)
    expected = decode(in_python(model), ids, copy.deepcopy(cache))
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=0, atol=2e-3)
    assert cache.stepper.recording
    assert cache.dtype == torch.float16


def test_replays_go_on_as_the_cache_grows_and_its_keys_split():
    model = decoder()
    ids, expected, cache = started(model, 1, 530, 60)
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=1e-4, atol=1e-5)
    assert cache.stepper.recording


def test_a_router_without_kernels_runs_eagerly():
    model = decoder(moe={"selection_bias": True})
    ids, expected, cache = started(model)
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=1e-4, atol=1e-5)
    assert not cache.stepper.recording


def test_a_hook_added_between_steps_sees_every_later_step():
    model, seen = decoder(), []
    ids, _, cache = started(model)
    model.blocks[1].feed_forward.register_forward_hook(lambda *_: seen.append(1))
    decode(model, ids, cache)
    assert len(seen) == ids.shape[1]


def test_routes_recorded_between_steps_are_all_there():
    model = decoder()
    ids, _, cache = started(model)
    with record_routes(model) as routes:
        decode(model, ids, cache)
    assert routes.layers[0].mask.shape == ids.shape


def test_a_replay_owns_its_memory():
    model = decoder()
    with ThreadPoolExecutor(1) as thread, torch.inference_mode():
        ids, expected, cache = thread.submit(started, model).result()
    twin = copy.deepcopy(cache)
    for weight in model.parameters():
        weight.data = weight.data.clone()
    gc.collect()
    litter = [torch.full((size,), torch.nan) for size in range(1, 4000, 7)]
    for each in (cache, twin):
        torch.testing.assert_close(decode(model, ids, each), expected, rtol=1e-4, atol=1e-5)
    assert all(each.isnan().all() for each in litter)


def test_inference_mode_replays_too():
    model = decoder(*FAMILIES["qwen3"])
    with torch.inference_mode():
        ids, expected, cache = started(model)
    assert cache.stepper.recording
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=1e-4, atol=1e-5)


def test_a_new_prompt_sees_replaced_weights():
    model, other = decoder(), decoder()
    ids, _, cache = started(model)
    model.load_state_dict(other.state_dict(), assign=True)
    for sequence in range(len(ids)):
        cache.truncate(sequence, 0)
    model.next_logits(ids[:, :2], cache)
    torch.testing.assert_close(decode(model, ids[:, 2:], cache), other(ids)[:, 2:], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("token", [-1, 50])
def test_a_bad_token_never_reaches_a_replay(token):
    model = decoder()
    *_, cache = started(model, 1)
    with pytest.raises((IndexError, ValueError)):
        model.next_logits(torch.tensor([[token]]), cache)
    assert cache.lengths == [4]


def test_a_change_of_the_thread_count_ends_a_recording(monkeypatch):
    model = decoder()
    ids, expected, cache = started(model)
    before, threads = cache.stepper.recording, torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1 if threads > 1 else 2)
    torch.testing.assert_close(decode(model, ids, cache), expected, rtol=1e-4, atol=1e-5)
    assert cache.stepper.recording not in (None, before)


def test_a_dispatch_mode_entered_between_steps_sees_them():
    model = decoder()
    ids, expected, cache = started(model)
    with FlopCounterMode(display=False) as counter:
        first = decode(model, ids[:, :1], cache)
    assert counter.get_total_flops()
    torch.testing.assert_close(torch.cat([first, decode(model, ids[:, 1:], cache)], 1), expected, rtol=1e-4, atol=1e-5)
    assert cache.stepper.recording
