from random import Random

import pytest
import torch

from sparsegate.models.sampling import Sampling


def by_sorting(sampling, logits, randoms):
    return sampling._choose_by_sorting(logits, randoms)  # an accelerator's way


WAYS = pytest.mark.parametrize("choose", [Sampling.choose, by_sorting])


@WAYS
@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (1, 0.7, [0, 2 / 3, 1 / 3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 0.01, [0, 1, 0]),
        (0, 1, [0, 1, 0]),
    ],
)
def test_samples_follow_the_distribution(choose, temperature, top_p, expected):
    places, logits, draws = [0, 511, 599], torch.full((600,), -torch.inf), 3000
    logits[places] = torch.tensor([0.1, 0.6, 0.3]).log()
    drawn = choose(Sampling(temperature, top_p), logits.expand(draws, -1), [Random(0)] * draws)
    counts = torch.tensor(drawn).bincount(minlength=600)[places]
    assert counts.sum() == draws
    assert (counts / draws).tolist() == pytest.approx(expected, abs=0.03)
    assert (counts > 0).tolist() == [share > 0 for share in expected]


@WAYS
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("row", [[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf]])
def test_logits_that_are_not_finite_are_refused(choose, temperature, row):
    with pytest.raises(FloatingPointError, match="not finite"):
        choose(Sampling(temperature, 0.9), torch.tensor([[0.0, 1.0], row]), [Random(0)] * 2)


def test_a_prompt_draws_the_same_in_any_batch_and_its_repeats_draw_others():
    sampling = Sampling(1, seed=3)
    other, first, repeat = (each.random() for each in sampling.randoms([[7], [1, 2], [1, 2]]))
    assert sampling.randoms([[1, 2]])[0].random() == first
    assert len({other, first, repeat}) == 3
