"""A file's tokenizer. It has the tokens and merges, but only names the way in which text is split before them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from sparsegate.checkpoints.families import UnsupportedError
from sparsegate.models import Tokenizer
from sparsegate.models.chat_template import ChatTemplate
from sparsegate.models.tokenizer_files import qwen_word, split_as_llama


class _Splitting(NamedTuple):
    """How a byte-level BPE prepares text.

    Attributes:
        word: the pattern of a word, unless it is GPT-2's.
        digits: whether each digit is set apart first.
        composed: whether text is put in Unicode's composed form.
        whole_words: whether a word of the vocabulary is one token, whatever the merges would make of it.
        begins: whether a text gets the beginning-of-text token, where the file does not say.
    """

    word: str | None = None
    digits: bool = False
    composed: bool = False
    whole_words: bool = False
    begins: bool = False


_UPPER, _LOWER, _BEFORE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_WORD = (
    rf"{_BEFORE}{_UPPER}*{_LOWER}+|{_BEFORE}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORD = qwen_word().replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting(_LLAMA3_WORD, whole_words=True, begins=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(qwen_word(), composed=True)),
    **dict.fromkeys(("refact", "starcoder", "smollm"), _Splitting(digits=True)),
    "smaug-bpe": _Splitting(_LLAMA3_WORD),
    "tekken": _Splitting(_TEKKEN_WORD, whole_words=True, begins=True),
    "olmo": _Splitting(composed=True),
    "gpt-2": _Splitting(),
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file often states only one of the tokens that end a reply, so llama.cpp knows the others by name too.
_END_NAMES = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}


def read_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if (model := keys.get("model", "none")) in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama"):
        raise UnsupportedError(f"its tokenizer is {model!r:.60}, not gpt2 or llama")
    tokens = keys["tokens"]
    types = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
    # Unused tokens pad the vocabulary to the embedding's size.
    vocabulary = {token: i for i, token in enumerate(tokens) if types[i] != TokenType.UNUSED}
    stated = {role: keys.get(f"{key}_token_id", -1) for role, key in _ROLES.items()}
    special = {role: tokens[i] for role, i in stated.items() if 0 <= i < len(tokens)}
    backend, begins = _byte_level(keys, vocabulary) if model == "gpt2" else _sentencepiece(keys, vocabulary, special)
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}  # whether special
    backend.add_tokens(
        [
            AddedToken(token, special=added[kind], normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in added
        ]
    )
    if keys.get("add_bos_token", begins) and "bos_token" in special:
        start = {"id": "start", "ids": [stated["bos_token"]], "tokens": [special["bos_token"]]}
        backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    ends = [keys.get(f"{key}_token_id", -1) for key in ("eos", "eot", "eom")]
    ends += [vocabulary[name] for name in _END_NAMES if name in vocabulary]
    source, tool_use = keys.get("tokenizer.chat_template"), keys.get("tokenizer.chat_template.tool_use")
    sampling = {ours: keys.get(f"general.sampling.{key}") for key, ours in _SAMPLING.items()}
    return Tokenizer(
        backend,
        tuple(dict.fromkeys(i for i in ends if 0 <= i < len(tokens))),
        ChatTemplate(source, special, tool_use) if source else None,
        special_tokens=special,
        sampling={name: value for name, value in sampling.items() if value is not None},
    )


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    """The backend, and whether a text begins with a token by default."""
    if (name := keys.get("pre")) not in _SPLITTINGS:
        raise UnsupportedError(f"its tokenizer splits text as {name!r:.60}, not as one of {', '.join(_SPLITTINGS)}")
    # The converter names Granite's for Refact's, but it keeps a space with the digit that follows, as GPT-2's does.
    splitting = _SPLITTINGS["gpt-2" if (name, keys["general.architecture"]) == ("refact", "granitemoe") else name]
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    backend = _bpe(vocabulary, merges, ignore_merges=splitting.whole_words)
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.digits else []
    steps += [pre_tokenizers.Split(tokenizers.Regex(splitting.word), "isolated")] if splitting.word else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.word)
    backend.normalizer = normalizers.NFC() if splitting.composed else None
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    return backend, splitting.begins


def _sentencepiece(
    keys: Mapping[str, Any], vocabulary: dict[str, int], special: Mapping[str, str]
) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece's BPE keeps no merges: it joins the two neighbours that make the token with the best score."""
    scores = keys.get("scores") or [0] * len(keys["tokens"])
    ranked = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    cuts = ((token[:i], token[i:]) for token in ranked for i in range(min(len(token), 256) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    backend = _bpe(vocabulary, merges, unk_token=special.get("unk_token"))
    split_as_llama(backend, {"add_prefix_space": keys.get("add_space_prefix", True)})
    return backend, True


def _bpe(vocabulary: dict[str, int], merges: list[Any], **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, **options))
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"its merges do not fit its tokens: {error!r:.200}") from error
