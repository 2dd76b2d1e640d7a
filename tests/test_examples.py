import random
import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_vowel_experts_classify_new_speakers_and_split_the_vowels(run, tmp_path):
    centres = {"iy": (300, 2700), "ih": (480, 2250), "aa": (900, 1150), "ah": (680, 1400), "uw": (350, 900)}
    noise = random.Random(0)
    rows = [
        f"{speaker},{vowel},{noise.gauss(f1, 35):.0f},{noise.gauss(f2, 90):.0f}"
        for speaker in range(30, 70)
        for vowel, (f1, f2) in centres.items()
    ]
    (tmp_path / "formants.csv").write_text("\r\n".join(["Speaker,Vowel,F1,F2", *rows]), encoding="utf-8-sig")
    output = run("vowels.py", tmp_path / "formants.csv", "--epochs", 300, "--picture", tmp_path / "vowels.png")
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) > 90
    cases = [[int(count) for count in row.split(",")] for row in re.findall(r"per expert: \[(.*)\]", output)]
    assert len({row.index(max(row)) for row in cases}) > 1
    assert imread(tmp_path / "vowels.png").std() > 0


def test_the_lstm_model_learns_a_text(run, tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 50)
    output = run("lstm.py", tmp_path / "text.txt", "--steps", 60, "--width", 24, "--experts", 8)
    assert float(re.search(r"held-out bits per byte: ([\d.]+)", output)[1]) < 3  # letter counts alone give 4.4


@pytest.mark.parametrize(("script", "message"), [("vowels.py", "has no column F1"), ("lstm.py", "at least 1300")])
def test_the_wrong_file_gets_a_message(run, tmp_path, script, message):
    (tmp_path / "file").write_text("Speaker,Vowel\n")
    with pytest.raises(SystemExit, match=message):
        run(script, tmp_path / "file")
