import json
import shutil

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from sparsegate.models import Tokenizer

TEXTS = ["The cat sees 12345 hens.", " a  1\n\n2", "cafe\u0301 DON'T", "<s>cat</s> cat <new> <pad><x>", "猫.\n\n"]
TEXTS += ["नमस्ते"]  # whose marks only Qwen3.5 keeps within a word


def byte_level():
    """Unlike each of transformers' classes in how it splits text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return trained(backend, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentencepiece():
    """As transformers 4 converted Llama 2's, with a space before every stretch of text."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return trained(backend)


def trained(backend, **options):
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False, **options)
    backend.train_from_iterator([word for text in TEXTS for word in text.split("<")], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return backend


def write(folder, backend, model_type="llama", **config):
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | config))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def ids(tokenizer):
    return [tokenizer.encode(text, add_special_tokens=special) for text in TEXTS for special in (False, True)]


def saved(tokenizer, folder):
    folder.mkdir()
    tokenizer.save(folder)
    return folder


SWALLOWS_SPACE = {"2": {"content": "</s>", "rstrip": True, "special": True, "normalized": False}}


@pytest.mark.parametrize(
    ("make", "model_type", "config"),
    [
        (byte_level, "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        (byte_level, "llama", {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}),
        (byte_level, "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        (byte_level, "llama", {"add_bos_token": False, "add_eos_token": True}),
        (byte_level, "llama", {"pad_token": "<pad>", "additional_special_tokens": ["<x>", "<new>"]}),
        (byte_level, "llama", {"extra_special_tokens": {"image_token": "<x>"}}),
        (byte_level, "llama", {"added_tokens_decoder": SWALLOWS_SPACE | {"900": {"content": "<new>"}}}),
        (byte_level, "llama", {"split_special_tokens": True}),
        (byte_level, "granitemoe", {"tokenizer_class": "GPT2Tokenizer"}),
        (byte_level, "olmoe", {"tokenizer_class": "GPTNeoXTokenizer", "add_bos_token": True}),
        (byte_level, "qwen3_moe", {"tokenizer_class": "Qwen2Tokenizer"}),
        (byte_level, "qwen3_moe", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        (byte_level, "qwen2_moe", {}),
        (byte_level, "qwen3_next", {}),
        (byte_level, "qwen3_5_moe", {"tokenizer_class": "Qwen2Tokenizer"}),
        (byte_level, "qwen3_5_text", {}),
        (byte_level, "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        (sentencepiece, "llama", {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True, "fill_token": None}),
        (sentencepiece, "mixtral", {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_a_tokenizer_gives_the_ids_of_transformers_also_in_a_folder_of_ours(tmp_path, make, model_type, config):
    base = write(tmp_path / "base", make(), model_type, **config)
    ours, theirs = Tokenizer.load(base), AutoTokenizer.from_pretrained(base)
    assert ids(ours) == ids(theirs)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.decode(ids(ours)[0]) == theirs.decode(ids(ours)[0])
    assert [*ours.start_ids, *ours.encode("cat")] == theirs.encode("cat")
    assert ids(Tokenizer.load(saved(ours, tmp_path / "ours"))) == ids(theirs)


def test_tokens_that_only_older_files_list_are_added(tmp_path):
    backend = byte_level()
    write(tmp_path, backend)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": backend.get_vocab_size()}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<pad>", "lstrip": True}}))
    assert ids(Tokenizer.load(tmp_path)) == ids(AutoTokenizer.from_pretrained(tmp_path))


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != "config.json")
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_saving_writes_back_the_files_of_the_base_with_only_new_end_tokens(tmp_path):
    base = write(tmp_path / "base", byte_level(), model_max_length=77, padding_side="left")
    (base / "additional_chat_templates").mkdir()
    more = {"generation_config.json": '{"eos_token_id":2, "top_p":0.8}', "merges.txt": "a b", "LICENSE": "Free."}
    more |= {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "{{ tools[0].name }}"}
    for name, text in more.items():
        (base / name).write_text(text)
    tokenizer, before = Tokenizer.load(base), contents(base)
    shutil.rmtree(base)
    assert contents(saved(tokenizer, tmp_path / "same")) == before
    assert (tokenizer.render_chat([]), tokenizer.render_chat([], tools=[{"name": "tide"}])) == ("plain", "tide")

    after = contents(saved(tokenizer.with_end_ids([7, 2]), tmp_path / "tuned"))
    (changed,) = (name for name in after if after[name] != before[name])
    assert json.loads(after[changed]) == {"eos_token_id": [2, 7], "top_p": 0.8}


def test_end_tokens_that_only_the_config_of_the_model_states_are_kept(tmp_path):
    base = write(tmp_path / "base", byte_level())
    (base / "config.json").write_text('{"model_type": "llama", "bos_token_id": 1, "eos_token_id": [2, 9]}')
    folder = saved(Tokenizer.load(base), tmp_path / "ours")
    assert json.loads((folder / "generation_config.json").read_text()) == {"bos_token_id": 1, "eos_token_id": [2, 9]}
