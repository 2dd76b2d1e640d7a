import json
import random
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsegate as sg
from sparsegate import hf
from sparsegate.analysis.inspection import counts as counting
from sparsegate.layers import PRESETS, Routing, record_routes
from sparsegate.layers.moe import MoE
from tests.analysis.inspection import oracle
from tests.analysis.inspection.samples import TEXTS, TOKENIZER, decoder
from tests.hf.families import EXPERTS, tiny_model

CONTEXT = 12


def spell(token):
    text = TOKENIZER.decode([token])
    if "\ufffd" not in text:
        return text
    bytes_in_order = zip(TOKENIZER.encode("üß猫"), "üß猫".encode(), strict=True)
    return next(f"\\x{byte:02x}" for each, byte in bytes_in_order if each == token)


def routed(model, documents, modules, num_experts, context=CONTEXT):
    """For each visit to a layer, the oracle's text. Every window runs alone and whole, with no padding."""
    seen, layers = [], {}
    hooks = [each.register_forward_pre_hook(lambda _, args: seen.append(args[1:3])) for each in modules]
    for name, texts in documents.items():
        for ids in map(TOKENIZER.encode, texts):
            for window in (ids[start : start + context] for start in range(0, len(ids), context)):
                with torch.no_grad():
                    model(torch.tensor([window]))
                for visit, (expert_ids, weights) in enumerate(seen):
                    rows = zip(window, range(context), expert_ids.tolist(), weights.tolist(), strict=False)
                    tokens = [oracle.token(*row, num_experts) for row in rows]
                    layers.setdefault(visit, {}).setdefault(name, []).append(tokens)
                seen.clear()
    for hook in hooks:
        hook.remove()
    return list(layers.values())


def ours(model, documents=None, context=CONTEXT):
    modules = [each.experts for each in model.modules() if isinstance(each, MoE)]
    documents = documents or {name: [text] for name, text in TEXTS.items()}
    return routed(model, documents, modules, model.config.moe.num_experts, context)


def check(result, layers, others=None):
    found = json.loads(json.dumps(result.to_dict(), allow_nan=False))["layers"]
    for index, (layer, got, text) in enumerate(zip(result.layers, found, layers, strict=True)):
        wanted = oracle.layer(text, layer.num_experts, result.context, spell, others and others[index])
        assert got.keys() - wanted.keys() == {"layer", "visit", "use_by_kind"}
        oracle.assert_matches({key: got[key] for key in wanted}, wanted)
        tokens = oracle.flat(oracle.flat(text.values()))
        oracle.assert_matches(layer.co_activation.tolist(), oracle.co_activation(tokens, layer.num_experts))
        for name, windows in text.items():
            shown = [tuple(dict.fromkeys(each)) for each in result.excerpts[name].experts[index]]
            assert shown == [each.experts for each in oracle.flat(windows)]


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_matches_the_oracle_around_a_dense_layer(preset, texts):
    model, other = (decoder(preset, layers=3, dense_layers=(1,)) for _ in range(2))
    result = sg.inspect(model, texts, against=other)
    assert [layer.layer for layer in result.layers] == [0, 2]
    check(result, ours(model), ours(other))


def test_batches_of_any_size_count_the_same(texts, monkeypatch):
    from sparsegate.analysis.inspection import run

    model = decoder("olmoe")
    monkeypatch.setattr(run, "batches", partial(run.batches, tokens=30))
    check(sg.inspect(model, texts), ours(model))


def test_a_quantised_model_matches_the_oracle(texts, tmp_path):
    decoder(width=128, experts=4).save(tmp_path / "model")
    model = sg.load(tmp_path / "model", quantize="int4")
    check(sg.inspect(model, texts), ours(model))


_LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "n_layers_per_attn_res_block": 1}


@pytest.mark.parametrize(("family", "settings"), [("deepseek_v3", {}), ("gpt_oss", {}), ("inkling2_loop_text", _LOOP)])
def test_a_transformers_model_matches_the_oracle(family, settings, texts):
    size = {"vocab_size": TOKENIZER.vocab_size}
    model = hf.CausalLM(tiny_model(family, **size, **settings), TOKENIZER)
    result = sg.inspect(model, texts, context=CONTEXT)
    modules = [each for name, each in model.named_modules() if name.endswith(".experts")]
    check(result, routed(model, {name: [text] for name, text in TEXTS.items()}, modules, EXPERTS))
    assert any(layer.visit for layer in result.layers) == bool(settings)
    assert len({layer.name for layer in result.layers}) == len(result.layers)


class Scripted(torch.nn.Module):
    """Gives each token id its routes from a table: any number of experts, the same one twice, and equal weights."""

    def __init__(self, seed, num_experts, choices):
        super().__init__()
        draw, shape = torch.Generator().manual_seed(seed), (TOKENIZER.vocab_size, choices)
        self.ids = torch.randint(num_experts + 1, shape, generator=draw)
        self.weights = torch.randint(3, shape, generator=draw).float()

    def forward(self, x, tokens, picks=None):
        return Routing(self.ids[tokens.ids], self.weights[tokens.ids])


def scripted(seed, num_experts, choices):
    model = decoder("hash", experts=num_experts, layers=1)
    model.blocks[0].feed_forward.router = Scripted(seed, num_experts, choices)
    return model


@given(
    domains=st.lists(
        st.lists(st.text("ab 1\n猫", min_size=1, max_size=25), min_size=1, max_size=3), min_size=1, max_size=3
    ),
    context=st.integers(2, 12),
    num_experts=st.integers(1, 6),
    choices=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_any_routes_of_any_documents_match_the_oracle(tmp_path_factory, domains, context, num_experts, choices, seed):
    folder, documents = tmp_path_factory.mktemp("domains"), {f"{i}.jsonl": each for i, each in enumerate(domains)}
    for name, texts in documents.items():
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    model, other = (scripted(each, num_experts, choices) for each in (seed, seed + 1))
    result = sg.inspect(model, [folder / name for name in documents], context=context, against=other)
    check(result, ours(model, documents, context), ours(other, documents, context))


def test_mixtrals_baselines_are_those_of_its_paper(texts):
    layer = sg.inspect(decoder(experts=8), texts).layers[0]
    assert (layer.first_choice_chance_even, layer.any_choice_chance_even) == pytest.approx((1 / 8, 1 - 6 / 8 * 5 / 7))


def test_a_model_saturates_against_itself(texts):
    model = decoder()
    saturation = sg.inspect(model, texts, against=model).layers[0].saturation
    assert (saturation.share, saturation.first_choice, saturation.chance_even) == pytest.approx((1, 1, 2 / 16))


def test_the_counts_are_those_of_record_routes_and_the_model_is_left_as_it_was(texts):
    model = decoder("switch").train()
    result = sg.inspect(model, texts[0], windows=2)
    assert model.training
    with record_routes(model.eval()) as routes:
        model(torch.tensor(TOKENIZER.encode(TEXTS["prose.txt"])[:24]).view(2, 12))
    wanted = [track.expert_ids.flatten().bincount(minlength=16).tolist() for track in routes.layers]
    assert [layer.counts for layer in result.layers] == wanted


def test_use_by_kind_matches_the_oracle(tmp_path):
    pieces = [("a", "word"), (" ", "space"), ("7", "digits"), (";", "punctuation"), ("\n", "line end")]
    pieces += [("\t", "indentation"), ("\t", "indentation"), ("<|endoftext|>", "special")]
    kinds = [kind for _, kind in pieces] + ["part of a character"] * 3
    (tmp_path / "text").write_text(text := "".join(piece for piece, _ in pieces) + "猫", encoding="utf-8")
    model = decoder()
    result = sg.inspect(model, tmp_path / "text")
    tokens = list(zip(ours(model, {"": [text]})[1][""][0], kinds, strict=True))
    assert result.kinds == {kind: kinds.count(kind) for kind in kinds}
    wanted = {kind: oracle.use([token for token, each in tokens if each == kind], 16) for kind in kinds}
    oracle.assert_matches(result.layers[1].use_by_kind, wanted)


def test_a_long_text_estimates_the_chance_of_overlap_from_a_sample(tmp_path):
    """The halves of the text share no expert, so a sample of its start alone would give 1."""
    letters = random.Random(0).choices("qQ", k=1500) + random.Random(1).choices("zZ", k=1500)
    (tmp_path / "text").write_text("".join(letters))
    (layer,) = sg.inspect(decoder("hash", layers=1), tmp_path / "text").layers
    assert layer.dead_experts == 14
    assert (layer.any_choice_chance_observed, layer.halves_distance) == pytest.approx((0.5, 1), abs=0.01)


def test_past_the_limit_on_counters_the_commonest_tokens_stay_exact(texts, monkeypatch):
    model = decoder()
    whole = sg.inspect(model, texts)
    monkeypatch.setattr(counting, "TOKEN_CELLS", 5 * 2 * 16)
    part = sg.inspect(model, texts)
    ids = [each for text in TEXTS.values() for each in TOKENIZER.encode(text)]
    commonest = sorted(set(ids), key=lambda each: (-ids.count(each), each))[:5]
    assert (whole.token_coverage, part.token_coverage) == (1, sum(map(ids.count, commonest)) / len(ids))
    assert part.layers[1].counts == whole.layers[1].counts
    for all_taken, taken in zip(whole.layers[1].top_tokens, part.layers[1].top_tokens, strict=True):
        kept = [each for each in all_taken if each.text in map(spell, commonest)]
        assert taken[: len(kept)] == kept
