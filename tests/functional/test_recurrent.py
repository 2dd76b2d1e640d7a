"""The short convolution and the gated delta rule, against loops in float64."""

from itertools import accumulate

import pytest
import torch

from sparsegate.functional import recurrent
from sparsegate.functional.recurrent import gated_delta_rule, short_convolution
from sparsegate.kernels.paging import PAGE, PagedState, PageTable, RecurrentState, Span, history_size, matrices_size
from tests.checkpoints.samples import distance


def convolution_oracle(x, weight):
    out = torch.zeros_like(x)
    for token in range(x.shape[1]):
        for back in range(min(token + 1, len(weight))):
            out[:, token] += x[:, token - back] * weight[-1 - back]
    return out * out.sigmoid()


def rule_oracle(queries, keys, values, beta_dt, a_log, dt_bias):
    (batch, length, heads, value_dim), key_dim, out = values.shape, keys.shape[3], []
    shared, state = torch.arange(heads) // (heads // keys.shape[2]), values.new_zeros(batch, heads, key_dim, value_dim)
    for t in range(length):
        q, k = (x[:, t, shared, :, None] for x in (queries, keys))
        q, k = (x / ((x * x).sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        beta, dt = beta_dt[:, t, :heads].sigmoid(), (beta_dt[:, t, heads:] + dt_bias).exp().log1p()
        state = state * (-a_log.exp() * dt).exp()[..., None, None]
        state = state + k * (beta[..., None] * (values[:, t] - (k * state).sum(2)))[:, :, None]
        out.append((q * state).sum(2) / key_dim**0.5)
    return torch.stack(out, 1)


def convolution(taps, channels, batch=2, length=150):
    """A function, its oracle, its inputs by token and its weights, and the size of its state."""
    tokens, weights = [torch.randn(batch, length, channels + 3)[..., 3:]], [torch.randn(taps, channels)]
    return short_convolution, convolution_oracle, tokens, weights, history_size(taps, channels)


def rule(key_heads, heads, key_dim, value_dim, batch=2, length=150):
    queries, keys = torch.randn(batch, length, 2, key_heads, key_dim).unbind(2)
    tokens = [queries, keys, torch.randn(batch, length, heads, value_dim), 4 * torch.randn(batch, length, 2 * heads)]
    weights = [torch.linspace(-7, 2, heads), torch.randn(heads)]
    return gated_delta_rule, rule_oracle, tokens, weights, matrices_size(heads, key_dim, value_dim)


def paged(function, tokens, weights, size, passes):
    """Each pass has a count for each sequence. Pages start as NaN, and all but the function's share must stay so."""
    tables, outputs = [PageTable() for _ in passes[0]], [[] for _ in passes[0]]
    starts = zip(*(accumulate(counts, initial=0) for counts in zip(*passes, strict=True)), strict=True)
    for counts, firsts in zip(passes, starts, strict=False):
        spans = {row: Span(firsts[row], count, tables[row]) for row, count in enumerate(counts) if count}
        for start, count, table in spans.values():
            if (number := (start + count - 1) // PAGE) not in table.pages:
                table.put(number, torch.full((2, size + 9), torch.nan))
        words = torch.tensor([(start, count, table.address) for start, count, table in spans.values()])
        rows = [
            torch.cat([each[row, s.start : s.start + s.count] for row, s in spans.items()])[None] for each in tokens
        ]
        out = function(*rows, *weights, RecurrentState(PagedState(list(spans.values()), words, 1), 5))[0]
        for row, piece in zip(spans, out.split([span.count for span in spans.values()]), strict=True):
            outputs[row].append(piece)
    for page in (page for table in tables for page in table.pages.values()):
        assert torch.cat([page[0], page[1, :5], page[1, -4:]]).isnan().all()
    return torch.stack(list(map(torch.cat, outputs)))


CASES = [(convolution, 4, 1061), (convolution, 1, 5), (rule, 2, 6, 13, 70), (rule, 1, 2, 128, 128), (rule, 3, 3, 1, 1)]
PASSES = [(1, 70), (2, 1), (61, 0), (1, 56), (1, 1), (84, 22)]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}{case[1:]}")


@each_case
def test_the_kernel_gives_the_oracles_result_and_the_same_bits_wherever_a_sequence_is_cut(case):
    function, oracle, tokens, weights, size = case[0](*case[1:])
    whole = function(*tokens, *weights)
    assert distance(whole, oracle(*(each.double() for each in tokens + weights))) < 2e-6
    assert torch.equal(paged(function, tokens, weights, size, PASSES), whole)


@each_case
def test_the_torch_form_continues_a_state(case, monkeypatch):
    monkeypatch.setattr(recurrent, "has_cpu_kernels", lambda *_: False)
    function, oracle, tokens, weights, size = case[0](*case[1:])
    wanted = oracle(*(each.double() for each in tokens + weights))
    assert distance(paged(function, tokens, weights, size, PASSES), wanted) < 2e-5


@pytest.mark.parametrize("length", [1, 64, 131])
@pytest.mark.parametrize("case", [(convolution, 4, 7), (rule, 2, 4, 5, 6)], ids=lambda case: case[0].__name__)
def test_gradients_are_the_oracles(case, length):
    function, oracle, tokens, weights, _ = case[0](*case[1:], length=length)
    inputs = [each.double().requires_grad_() for each in tokens + weights]
    got, wanted = function(*inputs), oracle(*inputs)
    grad = torch.randn_like(wanted)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, inputs, grad)) for out in (got, wanted)))


@pytest.mark.parametrize("trains", [False, True])
def test_16_bit_inputs_are_summed_in_float32_also_under_autocast(trains):
    function, oracle, tokens, weights, _ = rule(2, 4, 16, 16)
    inputs = [each.bfloat16().requires_grad_(trains) for each in tokens + weights]
    with torch.autocast("cpu", torch.bfloat16):
        got = function(*inputs)
    assert got.dtype == torch.bfloat16
    assert distance(got, oracle(*(each.double() for each in inputs))) < 2**-9


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_no_tokens_give_no_rows(batch, length):
    for function, _, tokens, weights, _ in convolution(4, 6, batch, length), rule(1, 2, 3, 4, batch, length):
        assert function(*tokens, *weights).shape[:2] == (batch, length)


def test_what_would_read_past_a_tensor_is_refused():
    for function, _, tokens, weights, size in convolution(4, 6), rule(1, 2, 3, 4):
        with pytest.raises(ValueError, match="give"):
            function(*tokens, *(each[..., 1:] for each in weights))
        with pytest.raises(ValueError, match=f"{size + 5} or more numbers"):
            paged(function, tokens, weights, size - 5, PASSES)
        with pytest.raises(ValueError, match="spans have 151 tokens"):
            paged(function, tokens, weights, size, [(151, 0)])
