import json

import pytest
from typer.testing import CliRunner

from sparsegate.cli.commands import app
from sparsegate.cli.formatting import count, digits, nbytes, parse_count
from tests.analysis.sizing.configs import MIXTRAL, SWITCH_BASE
from tests.checkpoints.samples import our_model


def run(*arguments):
    return CliRunner().invoke(app, ["size", *map(str, arguments)], catch_exceptions=False)


def test_the_options_reach_the_json(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    options = "--hardware a100 --price 2 --memory 40 --quantize int4 --batch 1,2k --tokens 1.5T --devices 4 --json"
    size = json.loads(run(tmp_path / "config.json", *options.split()).stdout)
    assert (size["total_parameters"], size["active_parameters"]) == (46_702_792_704, 12_879_925_248)
    assert (size["precision"], size["devices"], size["training"]["tokens"]) == ("int4", 4, 1.5e12)
    assert [size["hardware"][key] for key in ("tflops", "price", "memory")] == [312, 2, 40]
    assert [row["batch"] for row in size["serving"]["decode"]] == [1, 2000]


@pytest.mark.parametrize(
    ("config", "shown", "absent"),
    [
        (
            MIXTRAL,
            ["46,702,792,704", "Serving on 2 devices", "Sparsity pays", "does not fit", "Assumed price"],
            "Notes",
        ),
        (our_model(None).config.model_dump(), ["2 layers, dense", "tokens/s"], "experts"),
        (SWITCH_BASE, ["619,339,008", "an encoder and a decoder"], "Serving"),
    ],
)
def test_the_report_shows_what_applies_and_obeys_no_name(config, shown, absent, tmp_path):
    (file := tmp_path / "[red]\x1b[2J.json").write_text(json.dumps(config))
    heading, _, text = run(file).stdout.partition("\n")
    assert heading.endswith("[red]\\x1b[2J.json")
    assert [each for each in shown if each not in " ".join(text.split())] == []
    assert absent not in text


@pytest.mark.parametrize("option", ["--tokens=lots", "--batch=1,024", "--batch="])
def test_a_number_that_cannot_be_read_is_a_misuse(option):
    assert run("config.json", option).exit_code == 2


def test_numbers_are_read_and_written_as_people_do():
    assert list(map(parse_count, ["14.8T", "2788k", "1.3b", "3e9", "0.4"])) == [14.8e12, 2788e3, 1.3e9, 3e9, 0.4]
    assert [count(999_600), count(46.7e9), nbytes(0), nbytes(3 << 29)] == ["1.00M", "46.7B", "0 B", "1.50 GiB"]
    assert list(map(digits, [0.00123456, 99.96, 12345.6])) == ["0.00123", "100", "12,346"]
