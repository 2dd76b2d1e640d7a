import json

from typer.testing import CliRunner

from sparsegate.cli.commands import app
from sparsegate.models import Decoder, DecoderConfig, Tokenizer


def test_a_model_scores_the_same_exported_and_the_same_stored_as_quantised_at_load(tmp_path, monkeypatch):
    def run(command):
        result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
        return json.loads(result.stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("The cat sees the dog.\n" * 3)
    config = DecoderConfig(vocab_size=257, max_length=16, d_model=32, num_layers=1, num_heads=2, d_ff=64)
    Decoder(config, Tokenizer.train([""], 257)).save("ours")
    assert run("export ours --out theirs")["out"] == "theirs"
    assert run("quantize theirs --out small --quantize int4")["out"] == "small"
    assert run("eval ours text.txt") == run("eval theirs text.txt") != run("eval small text.txt")
    assert run("eval small text.txt") == run("eval ours text.txt --quantize int4")
