import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegate.kernels.cpu import isa
from sparsegate.kernels.cpu.sampling import draw
from sparsegate.models import Sampling


def choose(sampling, logits, draws=1):
    *settings, seed = sampling.words([1], 0)
    rows = torch.from_numpy(sampling.adjusted(np.float32(logits), [0], [], [])).repeat(draws, 1)
    return draw(rows, torch.tensor([[*settings, seed + i] for i in range(draws)])).tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"top_p": 0.01}, [0, 1, 0]),
        ({"temperature": 0}, [0, 1, 0]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_k": 2, "top_p": 0.65}, [0, 1, 0]),
        ({"min_p": 0.2}, [0, 2 / 3, 1 / 3]),
        ({"min_p": 0.2, "top_p": 0.65}, [0, 2 / 3, 1 / 3]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, expected):
    places, logits, draws = [0, 511, 599], np.full(600, -np.inf), 3000
    logits[places] = np.log([0.1, 0.6, 0.3])
    sampling = Sampling(**{"temperature": 1} | settings)
    counts = np.bincount(choose(sampling, logits, draws), minlength=600)[places]
    assert counts.sum() == draws
    assert (counts / draws).tolist() == pytest.approx(expected, abs=0.03)
    assert (counts > 0).tolist() == [share > 0 for share in expected]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_not_finite_are_refused(temperature, row):
    assert choose(Sampling(temperature, top_p=0.9), row) == [-1]


@given(st.lists(st.sampled_from([-np.inf, -1, 0, 3]), max_size=70))
def test_greedy_takes_the_first_of_the_likeliest(logits):
    assert choose(Sampling(), [*logits, -2]) == [np.argmax([*logits, -2])]


@pytest.mark.parametrize("supported", [isa.supported, tuple], ids=["this processor", "one without kernels"])
def test_a_long_tail_is_drawn_as_often_as_its_softmax_says(supported, monkeypatch):
    monkeypatch.setattr(isa, "supported", supported)
    logits = torch.randn(1001) * 2
    probs, order = (logits.double() / 0.8).softmax(0).sort(descending=True)
    nucleus = probs * (probs.cumsum(0) - probs < 0.9)
    drawn = torch.tensor(choose(Sampling(0.8, top_p=0.9), logits.numpy(), 8000)).bincount(minlength=1001)[order]
    assert not drawn[nucleus == 0].any()
    assert (drawn.cumsum(0) / 8000 - nucleus.cumsum(0) / nucleus.sum()).abs().max() < 0.02


ids = st.lists(st.integers(0, 5), max_size=12)


@given(ids.filter(len), ids, st.integers(1, 3))
def test_a_generation_config_changes_the_logits_as_in_transformers(prompt, reply, size):
    tf = pytest.importorskip("transformers")
    stated = {"repetition_penalty": 1.3, "no_repeat_ngram_size": size, "min_new_tokens": 3, "suppress_tokens": [7]}
    stated |= {"begin_suppress_tokens": [8], "bad_words_ids": [[1, 2]], "sequence_bias": [[[3], 2.0], [[0, 4], -1.0]]}
    processors = [
        tf.SequenceBiasLogitsProcessor({(3,): 2.0, (0, 4): -1.0}),
        tf.RepetitionPenaltyLogitsProcessor(1.3),
        tf.NoRepeatNGramLogitsProcessor(size),
        tf.NoBadWordsLogitsProcessor([[1, 2]]),
        tf.MinNewTokensLengthLogitsProcessor(len(prompt) + 1, 3, 9),
        tf.SuppressTokensLogitsProcessor([7]),
        tf.SuppressTokensAtBeginLogitsProcessor([8], len(prompt) + 1),
    ]
    logits = torch.randn(1, 10)
    got = Sampling.of(stated).adjusted(logits[0].numpy(), [6, *prompt], reply, [9])
    expected = tf.LogitsProcessorList(processors)(torch.tensor([[6, *prompt, *reply]]), logits)
    torch.testing.assert_close(torch.from_numpy(got), expected[0])


def test_presence_and_frequency_count_the_reply_alone():
    sampling = Sampling(presence_penalty=1, frequency_penalty=0.25)
    assert sampling.adjusted(np.zeros(4, np.float32), [0, 1], [1, 2, 2], []).tolist() == [0, -1.25, -1.5, 0]


def test_given_settings_overrule_the_config_and_what_is_lacked_is_named(caplog):
    sampling = Sampling.of({"top_k": 20, "top_p": 0.8, "typical_p": 0.5, "num_beams": 1}, 1.0, top_p=0.5)
    assert (sampling.top_k, sampling.top_p) == (20, 0.5)
    assert "sets typical_p, which" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [{"temperature": math.nan}, {"top_p": 0}, {"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"stop": ""}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}="):
        Sampling(**setting)


@pytest.mark.parametrize("key", ["5", -1, (), (1, 2.0)])
def test_a_bias_needs_token_ids(key):
    with pytest.raises(ValueError, match="choose token ids"):
        Sampling(logit_bias={key: 1})


def test_a_bias_lifts_only_its_own_tokens_ban_and_none_is_the_default():
    stated = {"suppress_tokens": [0, 1], "top_p": 0.8}
    sampling = Sampling.of(stated, logit_bias={1: 0, 2: 3}, top_p=None, stop=None, top_k=np.int64(3))
    assert sampling.adjusted(np.zeros(3, np.float32), [0], [], []).tolist() == [-math.inf, 0, 3]
    assert (sampling.top_p, sampling.stop) == (0.8, ())
