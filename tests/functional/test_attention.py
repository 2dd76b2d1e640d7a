import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate import functional
from sparsegate.kernels.paging import PAGE, PagedState, PageTable, Span

CPU = torch.device("cpu")


def oracle(queries, keys, values, scale, window=None):
    """One sequence, [L, heads, D], head by head in float64."""
    out, group = torch.empty(queries.shape, dtype=torch.float64), queries.shape[1] // keys.shape[1]
    for head in range(queries.shape[1]):
        scores = queries[:, head].double() @ keys[:, head // group].double().T * scale
        distance = torch.arange(len(scores))[:, None] - torch.arange(len(scores))
        hidden = (distance < 0) | (distance >= (window or len(scores)))
        out[:, head] = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values[:, head // group].double()
    return out


def heads(sequences, length, kv_heads, group, width, dtype=torch.float32):
    return (
        torch.randn(sequences, length, (group + 2) * kv_heads, width)
        .to(dtype)
        .split([group * kv_heads, kv_heads, kv_heads], 2)
    )


def assert_near(got, expected, tolerance=1e-5):
    assert (got - expected).abs().max() <= tolerance * expected.abs().max()


@given(
    st.integers(1, 2), st.integers(1, 300), st.integers(1, 3), st.integers(1, 7), st.sampled_from([2, 10, 64, 80, 128])
)
def test_a_whole_sequence_attends_causally(sequences, length, kv_heads, group, width):
    tensors = heads(sequences, length, kv_heads, group, width)
    for got, *alone in zip(functional.attention(*tensors), *tensors, strict=True):
        assert_near(got, oracle(*alone, width**-0.5))


def test_gradients_are_the_oracles():
    tensors = [each.clone().requires_grad_() for each in heads(1, 9, 2, 3, 8)]
    grad = torch.randn(9, 6, 8)
    got = torch.autograd.grad(functional.attention(*tensors, 0.2)[0], tensors, grad)
    expected = torch.autograd.grad(oracle(*(each[0] for each in tensors), 0.2), tensors, grad.double())
    for pair in zip(got, expected, strict=True):
        assert_near(*pair)


def check_packed(sequences, length, kv_heads, group, width, dtype=torch.float32, tolerance=1e-5):
    packed = torch.cat(heads(sequences, length, kv_heads, group, width, dtype), 2).requires_grad_()
    out = functional.packed_attention(packed, kv_heads)
    parts = packed.split([group * kv_heads, kv_heads, kv_heads], 2)
    expected, grad = (
        torch.stack([oracle(*alone, width**-0.5) for alone in zip(*parts, strict=True)]),
        torch.randn_like(out),
    )
    assert out.dtype == dtype
    assert_near(out, expected, tolerance)
    gradients = *torch.autograd.grad(out, packed, grad), *torch.autograd.grad(expected, packed, grad.double())
    assert_near(*gradients, tolerance)


@given(st.integers(1, 2), st.integers(1, 300), st.integers(1, 2), st.integers(1, 4), st.sampled_from([2, 10, 80, 256]))
def test_packed_heads_have_the_oracles_gradient(sequences, length, kv_heads, group, width):
    check_packed(sequences, length, kv_heads, group, width)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@settings(max_examples=8)
@given(st.integers(2, 200), st.integers(1, 3), st.sampled_from([10, 64, 80]))
def test_narrow_heads_are_within_rounding_of_the_oracle(dtype, length, group, width):
    check_packed(2, length, 2, group, width, dtype, 2 * torch.finfo(dtype).eps)


@given(st.integers(1, 300), st.sampled_from([1, 5, 64, 130]), st.integers(1, 3))
def test_a_window_hides_older_tokens_from_the_output_and_its_gradient(length, window, group):
    packed = torch.cat(heads(1, length, 2, group, 10), 2).requires_grad_()
    expected, grad = oracle(*packed[0].split([2 * group, 2, 2], 1), 0.3, window), torch.randn(length, 2 * group, 10)
    out = functional.packed_attention(packed, 2, 0.3, window=window)[0]
    assert_near(out, expected)
    assert_near(functional.packed_attention(packed.detach(), 2, 0.3, window=window)[0], expected)
    assert_near(*torch.autograd.grad(out, packed, grad), *torch.autograd.grad(expected, packed, grad.double()))


def paged(sequences, passes, scale=0.3, window=None, narrow=False, empty=torch.empty):
    """Read sequences of (queries, keys, values) in passes that give each a count of tokens. The layer is the second."""
    _, kv_heads, width = sequences[0][1].shape
    shape, dtype = functional.attention_page(kv_heads, width, sequences[0][1].dtype, CPU, narrow)
    tables, outputs, starts = [PageTable() for _ in sequences], [[] for _ in sequences], [0] * len(sequences)
    for counts in passes:
        spans = {row: Span(starts[row], count, tables[row]) for row, count in enumerate(counts) if count}
        for start, count, table in spans.values():
            for number in range(-(-start // PAGE), -(-(start + count) // PAGE)):
                table.put(number, empty((2, *shape), dtype=dtype).fill_(torch.nan))  # a page is never cleared
            for number in range(max(start + 1 - window, 0) // PAGE if window else 0):
                table.pages.pop(number, torch.empty(0)).fill_(torch.nan)
        index = torch.tensor([(start, count, table.address) for start, count, table in spans.values()])
        parts = [[each[start : start + count] for each in sequences[row]] for row, (start, count, _) in spans.items()]
        given = (torch.cat(each)[None] for each in zip(*parts, strict=True))
        out = functional.attention(*given, scale, window=window, state=PagedState(list(spans.values()), index, 1))
        for row, each in zip(spans, out[0].split([span.count for span in spans.values()]), strict=True):
            outputs[row].append(each)
            starts[row] += len(each)
    return [torch.cat(each) for each in outputs]


def sequence(length, *sizes, dtype=torch.float32):
    return [each[0] for each in heads(1, length, *sizes, dtype)]


@pytest.mark.parametrize(
    ("dtype", "narrow", "tolerance"),
    [
        (torch.float32, False, 1e-5),
        (torch.float32, True, 2e-3),
        (torch.bfloat16, False, 1e-2),
        (torch.float64, False, 1e-9),
    ],
)
@settings(max_examples=12)
@given(
    st.lists(st.sampled_from([1, 63, 255, 510, 512, 1023]), min_size=2, max_size=2),
    st.lists(st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 70), (0, 1)]), min_size=1, max_size=3),
    st.sampled_from([(2, 1, 6), (1, 3, 72), (2, 2, 32)]),
    st.sampled_from([None, None, 1, 7, 64, 600]),
)
def test_a_ragged_batch_continues_from_its_pages(dtype, narrow, tolerance, prompts, passes, sizes, window):
    sequences = [sequence(sum(counts), *sizes, dtype=dtype) for counts in zip(prompts, *passes, strict=True)]
    for got, whole in zip(paged(sequences, [prompts, *passes], 0.3, window, narrow), sequences, strict=True):
        assert_near(got, oracle(*whole, 0.3, window), tolerance)


def test_a_step_past_the_most_splits_reads_every_key():
    queries, keys, values = whole = sequence(8300, 1, 1, 4)
    expected = (keys[:, 0].double() @ queries[-1, 0].double() * 0.3).softmax(0) @ values[:, 0].double()
    assert_near(paged([whole], [[8299], [1]])[0][-1, 0], expected)


@pytest.mark.parametrize("factor", [2.0**20, 2.0**-30])
def test_narrow_pages_hold_keys_and_values_outside_the_range_of_fp16(factor):
    queries, keys, values = sequence(70, 1, 2, 8)
    whole = queries / factor, keys * factor, values * factor
    assert_near(paged([whole], [[69], [1]], narrow=True)[0], oracle(*whole, 0.3), 2e-3)


def test_a_step_has_the_same_bits_in_any_batch():
    one, other = sequence(300, 2, 2, 16), sequence(2000, 2, 2, 16)
    assert torch.equal(paged([one], [[299], [1]])[0], paged([one, other], [[299, 1999], [1, 1]])[0])


def test_a_group_larger_than_a_task_decodes():
    whole = sequence(1, 1, 100, 4)
    assert_near(paged([whole], [[1]])[0], whole[2].expand(1, 100, 4))


def test_what_would_reach_past_the_pages_is_refused():
    tensors, table = heads(1, 2, 2, 1, 8), PageTable()
    table.put(0, torch.empty(1, 2, 2, PAGE, 8))
    with pytest.raises(ValueError, match="spans have 3 tokens"):
        functional.attention(*tensors, state=PagedState([Span(0, 3, table)], torch.tensor([[0, 3, table.address]]), 0))
    with pytest.raises(ValueError, match="use attention_page"):
        functional.attention(*tensors, state=PagedState([Span(0, 2, table)], torch.tensor([[0, 2, table.address]]), 0))
    with pytest.raises(ValueError, match="window=0"):
        functional.attention(*tensors, window=0)
    with pytest.raises(ValueError, match="divisor of H"):
        functional.attention(torch.randn(1, 2, 3, 8), *tensors[1:])
