import json
import subprocess
import sys

import pytest

from sparsegate.cli import commands, display, main

SETTINGS = "d_model = 16\nnum_layers = 1\nnum_heads = 2\nd_ff = 16\nvocab_size = 280\ncontext = 16\nsteps = 50\n"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command in a folder that holds text and settings; return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my text.txt").write_text("The cat sees the [bold]dog[/red] \x1b[2J today.\n" * 200)
    (tmp_path / "small.toml").write_text(SETTINGS)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sparsegate", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


def test_help_loads_neither_torch_nor_numba():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sparsegate", "train", "--help"], capture_output=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert b"--resume" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numba", "numpy"}


def test_train_generate_and_eval_work_together(cli, tmp_path):
    options = ["--out", "run", "--config", "small.toml", "--steps", "40", "--set", "learning_rate=0.05"]
    status, out, err = cli("train", "my text.txt", *options, "--set", "context=32", "--json")
    trained = json.loads(out)
    assert (status, trained["steps"]) == (0, 40)
    assert trained.keys() >= {"train_loss", "valid_loss", "tokens_per_second", "backend"}
    assert all(shown in err for shown in ("step 40/40", "tokens/s", "left", "max/mean load", "dead experts"))
    assert (tmp_path / "run/training.png").read_bytes().startswith(b"\x89PNG")

    greedy = ("generate", "run", "The cat sees", "--temperature", "0", "--max-tokens", "30")
    assert " the [bold]dog[/red] \x1b[2J" in json.loads(cli(*greedy, "--json")[1])["text"]
    assert " the [bold]dog[/red] \\x1b[2J" in cli(*greedy)[1]

    scored = json.loads(cli("eval", "run", "my text.txt", "--context", "9", "--windows", "5", "--json")[1])
    assert scored.keys() == {"loss", "perplexity", "bits_per_byte", "tokens"}
    assert scored["tokens"] == 40
    assert f"loss {scored['loss']:.4f}" in cli("eval", "run", "my text.txt", "--context", "9", "--windows", "5")[1]


def test_compare_prints_a_row_for_each_run_under_a_live_display(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sparsegate.training.plots.plot_run", lambda records, file: None)
    options = ["--presets", "switch, olmoe", "--out", "all", "--config", "small.toml", "--steps", "2"]
    status, out, err = cli("compare", "my text.txt", *options)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[2:5]] == ["dense", "switch", "olmoe"]
    assert "━" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "gone.txt", "--out", "run"], "gone.txt does not exist"),
        (["train", "--out", "run", "--preset", "swich"], "no preset 'swich'"),
        (["train", "--out", "run", "--config", "my text.txt"], "not valid TOML"),
        (["train", "--out", "run", "--config", "gone.toml"], "gone.toml"),
        (["train", "--out", "run", "--set", "steps"], "KEY=VALUE"),
        (["train", "--out", "."], "already holds"),
        (["generate", ".", "hi"], "config.json"),
        (["generate", "./no/such/\x1b[2Jmodel", "hi"], "such/\\x1b[2Jmodel does not exist"),
        (["eval", ".", "my text.txt", "--dtype", "int8"], "dtype='int8'"),
    ],
)
def test_bad_input_ends_in_one_line_and_a_failure(cli, tmp_path, arguments, message):
    status, out, _ = cli(*arguments)
    assert message in status  # sys.exit prints a string on stderr, and exits with 1
    assert "\n" not in status
    assert not out
    assert not (tmp_path / "run").exists()


def test_printable_keeps_text_and_spells_out_controls():
    assert display.printable("é猫\t\n\r\x07\x1b\x9b") == "é猫\t\n\\r\\x07\\x1b\\x9b"


def test_eval_checks_its_data_before_it_looks_for_the_model(cli):
    assert "absent.txt does not exist" in cli("eval", "./no model", "absent.txt")[0]


def test_the_last_collection_is_skipped_unless_nanobind_would_call_that_a_leak(monkeypatch):
    frozen = []
    monkeypatch.setattr(commands.gc, "freeze", lambda: frozen.append(True))
    function_type = type("nb_func", (), {"__module__": "nanobind"})
    commands._skip_last_collection()
    assert not frozen
    function_type.__module__ = __name__
    commands._skip_last_collection()
    assert frozen or "triton" in sys.modules  # which may bring the real one
