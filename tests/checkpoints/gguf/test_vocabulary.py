"""A file's tokenizer, against transformers' classes over the same tokens."""

import json

import pytest
import tokenizers
from transformers import AutoTokenizer, GPT2Tokenizer, GPTNeoXTokenizer, LlamaTokenizer, Qwen2Tokenizer

import sparsegate as sg
from sparsegate.checkpoints.gguf.vocabulary import read_tokenizer
from tests.checkpoints.gguf.files import TEMPLATE, model_and_file

TEXTS = ["It's 12345 o'clock,  7 CATS'LL sit.\n\n  the café\t日本 🙂", "the<|end|> cat <|end|>the"]


def keys(**stated):
    return {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in stated.items()}


@pytest.mark.parametrize(
    ("architecture", "pre", "kind"),
    [
        ("llama", "gpt-2", GPT2Tokenizer),
        ("granitemoe", "refact", GPT2Tokenizer),
        ("olmoe", "olmo", GPTNeoXTokenizer),
        ("qwen3moe", "qwen2", Qwen2Tokenizer),
    ],
)
def test_bytes_are_split_as_the_original_class_does(architecture, pre, kind):
    # Its merges cross the borders of words, so that any other way to split shows.
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<|end|>"], initial_alphabet=to_bytes.alphabet())
    learner.train_from_iterator([text[i : i + 2] for text in TEXTS for i in range(len(text))], trainer)
    learnt = json.loads(learner.to_str())["model"]
    vocabulary, merges = learnt["vocab"], list(map(tuple, learnt["merges"]))
    theirs = kind(vocab=vocabulary, merges=merges, eos_token="<|end|>")
    tokens, types = sorted(vocabulary, key=vocabulary.get), [3] + [1] * (len(vocabulary) - 1)
    stated = keys(model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=list(map(" ".join, merges)))
    ours = read_tokenizer(stated | {"general.architecture": architecture})
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs(text).input_ids
    assert ours.decode(ours.encode(TEXTS[1])) == TEXTS[1]


def test_sentencepiece_merges_follow_from_the_scores():
    merges = [("a", "t"), ("c", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("c", "at"), ("ca", "t")]
    pieces = [*dict.fromkeys(map("".join, merges)), *"▁thecas"]
    tokens = ["<unk>", "<s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types, scores = [2, 3, 3] + [6] * 256 + [1] * len(pieces), [-float(i) for i in range(len(tokens))]
    ours = read_tokenizer(keys(model="llama", tokens=tokens, token_type=types, scores=scores, bos_token_id=1))
    vocabulary = {token: i for i, token in enumerate(tokens)}
    theirs = LlamaTokenizer(vocab=vocabulary, merges=merges, eos_token="<|end|>", add_bos_token=True)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs(text).input_ids
        assert ours.decode(ours.encode(text)) == text


def test_the_template_the_ends_and_the_sampling_go_with_the_model(tmp_path):
    stated = keys(eot_token_id=7, bos_token_id=0, add_bos_token=True) | {"general.sampling.temp": 0.95}
    model_and_file(path := tmp_path / "tiny.gguf", keys=stated)
    out, chat = sg.export(path, tmp_path / "out"), [{"role": "user", "content": "the cat"}]
    for ours in sg.load(path).tokenizer, sg.load(out).tokenizer:
        assert (ours.start_ids, ours.end_ids, ours.sampling["temperature"]) == ((0,), (0, 7), 0.95)
        assert ours.render_chat(chat) == "user: the cat<|endoftext|>"
    theirs = AutoTokenizer.from_pretrained(out)
    assert (theirs.chat_template, theirs(TEXTS[0]).input_ids) == (TEMPLATE, [0, *ours.encode(TEXTS[0])])
