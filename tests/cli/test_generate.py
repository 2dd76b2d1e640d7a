import io
import json
import sys

import pytest

from sparsegate.cli import main
from sparsegate.models import Decoder, DecoderConfig, Tokenizer


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def generate(monkeypatch, capsys, tmp_path):
    tokenizer = Tokenizer.train(["the cat sat on the mat"], 260)
    config = DecoderConfig(vocab_size=260, max_length=150, d_model=16, num_layers=1, num_heads=2, d_ff=16)
    Decoder(config, tokenizer).save(tmp_path)

    def run(*arguments, stdin=None):
        options = ["--max-tokens", "5", "--seed", "1"]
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


def test_no_prompt_at_all_is_refused(generate):
    assert "no prompt" in generate()[0]
