import io
import json
import math
import os
import subprocess
import sys

import pytest

from sparsegate.cli import main
from sparsegate.models import Decoder, DecoderConfig, Engine, Sampling, Tokenizer
from tests.checkpoints import samples


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def generate(monkeypatch, capsys, tmp_path):
    tokenizer = Tokenizer.train(["the cat sat on the mat"], 260)
    config = DecoderConfig(vocab_size=260, max_length=150, d_model=16, num_layers=1, num_heads=2, d_ff=16)
    Decoder(config, tokenizer).save(tmp_path)

    def run(*arguments, stdin=None, options=("--max-tokens", "5", "--seed", "1"), config=None):
        if config is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(config))
        monkeypatch.setattr(sys, "argv", ["sparsegate", "generate", str(tmp_path), *arguments, *options])
        monkeypatch.setattr(sys, "stdin", stdin or io.StringIO())
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_several_prompts_give_what_each_gives_alone_with_both_speeds(generate):
    _, out, err = generate("the cat", "a", "--json")
    result = json.loads(out)
    assert result["texts"] == [json.loads(generate(each, "--json")[1])["text"] for each in ("the cat", "a")]
    assert result["prefill_tokens_per_second"] > 0 < result["decode_tokens_per_second"]
    assert err.count("tokens/s") == 2


def test_lines_of_stdin_are_the_turns_of_a_chat(generate):
    turns = json.loads(generate("--chat", "--json", stdin=io.StringIO("the cat\n\nthe mat\r\n"))[1])["turns"]
    assert len(turns) == 2
    assert turns[0]["text"] == json.loads(generate("the cat", "--chat", "--json")[1])["text"]
    assert turns[1]["text"] != json.loads(generate("the mat", "--chat", "--json")[1])["text"]


def test_a_line_past_the_context_ends_a_pipe_but_not_a_chat_at_a_terminal(generate):
    lines = "z" * 200 + "\nthe cat\n"
    assert "start a new chat" in generate("--chat", stdin=io.StringIO(lines))[0]
    status, _, err = generate("--chat", stdin=Terminal(lines))
    assert status == 0
    assert "start a new chat" in err
    assert "tokens/s" in err


def test_a_piped_file_may_have_a_byte_order_mark_but_not_other_bytes(generate):
    def piped(encoding):
        return generate("--json", stdin=io.TextIOWrapper(io.BytesIO("the cat\r\n".encode(encoding)), "utf-8"))

    assert json.loads(piped("utf-8-sig")[1])["text"] == json.loads(generate("the cat", "--json")[1])["text"]
    assert "give it in UTF-8" in piped("utf-16")[0]


def test_bad_sampling_is_refused_before_the_model_is_read(generate, tmp_path):
    (tmp_path / "config.json").unlink()
    assert "top_p=2" in generate("the cat", "--top-p", "2")[0]


def test_transformers_prints_nothing_of_its_own(tmp_path):
    model = samples.their_model("mixtral", hidden_act="relu")
    model.register_buffer("spare", model.lm_head.weight[0].clone())  # transformers reports it in a table
    model.save_pretrained(tmp_path)
    samples.tokenizer().save(tmp_path)
    plain = {name: value for name, value in os.environ.items() if not name.endswith(("_VERBOSITY", "TQDM_DISABLE"))}
    command = [sys.executable, "-m", "sparsegate", "generate", tmp_path, "the cat", "--max-tokens", "1"]
    why, speeds = subprocess.run(command, capture_output=True, env=plain, check=True).stderr.splitlines()
    assert b"runs in transformers" in why
    assert speeds.startswith(b"prefill")


def test_no_prompt_at_all_is_refused(generate):
    assert "no prompt" in generate()[0]


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, "", Sampling(0.8, top_p=0.95)),
        ({"do_sample": True}, "", Sampling(1)),
        ({"do_sample": False, "temperature": 0.7}, "", Sampling(0)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}, "", Sampling(0.6, 20, 0.9)),
        ({"temperature": None, "min_p": 0.1, "stop_strings": "x"}, "", Sampling(1, min_p=0.1, stop="x")),
        ({"temperature": 0.6, "top_k": 20, "top_p": 0.9}, "--temperature 0 --top-k 0", Sampling(0, top_p=0.9)),
        (
            {"repetition_penalty": 1.05, "suppress_tokens": [3]},
            "--top-p 0.5 --min-p 0.2 --repetition-penalty 2 --stop a --stop b --seed 0",
            Sampling(0.8, 0, 0.5, 0.2, 2, logit_bias={(3,): -math.inf}, seed=0, stop=["a", "b"]),
        ),
    ],
)
@pytest.mark.parametrize("way", ["the cat", "--chat", "--no-chat"])
def test_options_overrule_the_generation_config_which_overrules_our_defaults(
    generate, monkeypatch, way, config, options, expected
):
    added, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda *given, **more: added.append(add(*given, **more)) or added[-1])
    generate(way, options=options.split(), config=config | {"max_new_tokens": 1}, stdin=io.StringIO("the cat\n"))
    assert (added[-1].sampling, added[-1].max_new_tokens) == (expected, 1)


def test_a_reply_ends_before_a_stop_string(generate):
    config = {"sequence_bias": [[[ord("a") - 32], 1000]]}  # the end token, and then the bytes from "!" on
    assert generate("the cat", config=config)[1] == "aaaaa\n"
    result = json.loads(generate("the cat", "--stop", "aa", "--json")[1])
    assert (result["text"], result["finish_reasons"], result["tokens"]) == ("", ["stop"], 2)


@pytest.mark.parametrize("way", ["the cat", "--chat"])
def test_a_note_says_when_a_default_or_the_context_cut_a_reply_off(generate, way):
    def notes(*options):
        config = {"max_new_tokens": 3, "min_new_tokens": 999}
        return generate(way, options=options, config=config, stdin=io.StringIO("the cat\n"))[2]

    assert "cut off at 3 tokens" in notes()
    assert "cut off" not in notes("--max-tokens", "3")
    assert "context of 150 tokens" in notes("--max-tokens", "999")


def test_a_line_that_does_not_fit_in_memory_leaves_a_chat_at_a_terminal_as_it_was(generate, monkeypatch):
    monkeypatch.setattr("sparsegate.models.engine.cache.free_memory", lambda _: 12000)  # one page
    status, out, err = generate("--chat", "--json", stdin=Terminal("z" * 80 + "\nthe cat\n"))
    assert (status, len(json.loads(out)["turns"])) == (0, 1)
    assert err.count("does not fit in memory") == 1
