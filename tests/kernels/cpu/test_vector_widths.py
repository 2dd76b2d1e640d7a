"""Attention, recurrences and routing at other processors' vector widths, which LLVM splits or widens to run here."""

import pytest
import torch

from sparsegate.functional.routing import fused_logits, fused_top_k
from sparsegate.kernels.cpu import isa
from tests.functional.test_attention import assert_near, check_packed, oracle, paged, sequence
from tests.functional.test_recurrent import PASSES, convolution, rule
from tests.functional.test_recurrent import paged as recurrent_paged


@pytest.fixture(params=[isa.AVX512, isa.AVX2, isa.NEON], ids=lambda each: each.name, autouse=True)
def _width(request, monkeypatch):
    monkeypatch.setattr(isa, "widest", lambda: request.param)


@pytest.mark.parametrize(("group", "width"), [(2, 64), (3, 6), (7, 80)])
def test_a_prompt_and_then_a_step_attend_as_the_oracle(group, width):
    queries, keys, values = sequence(531, 1, group, width)
    whole = queries, keys.half().float(), values.half().float()
    assert_near(paged([whole], [[530], [1]], 0.2, narrow=True)[0], oracle(*whole, 0.2))


@pytest.mark.parametrize(("group", "width"), [(1, 256), (3, 6), (7, 80)])
def test_attention_has_the_oracles_gradient(group, width):
    check_packed(1, 261, 1, group, width)


def test_the_recurrent_kernels_give_the_oracles_result():
    for function, wanted, tokens, weights, size in convolution(4, 531), rule(1, 2, 19, 70):
        got = recurrent_paged(function, tokens, weights, size, PASSES)
        assert_near(got, wanted(*(each.double() for each in tokens + weights)))


def test_routing_picks_the_best_experts():
    x, weight = torch.randn(29, 45), torch.randn(37, 45)
    ids, weights = fused_top_k(fused_logits(x, weight), 18, False)
    expected = (x.double() @ weight.double().T).softmax(-1).topk(18)
    assert torch.equal(ids, expected.indices)
    assert_near(weights, expected.values)
