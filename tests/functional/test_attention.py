import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegate import functional

CPU = torch.device("cpu")


def oracle(queries, keys, values, scale):
    """One sequence, [L, heads, D], head by head in float64."""
    out, group = torch.empty(queries.shape, dtype=torch.float64), queries.shape[1] // keys.shape[1]
    for head in range(queries.shape[1]):
        scores = queries[:, head].double() @ keys[:, head // group].double().T * scale
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        out[:, head] = scores.masked_fill(later, -torch.inf).softmax(-1) @ values[:, head // group].double()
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


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float32,) * 2, (torch.float32, torch.float16), (torch.bfloat16,) * 2, (torch.float64,) * 2],
)
@settings(max_examples=8)
@given(
    st.lists(st.sampled_from([0, 1, 63, 255, 510, 512, 1023]), min_size=1, max_size=2),
    st.lists(st.sampled_from([1, 1, 2, 70]), min_size=1, max_size=3),
    st.sampled_from([(2, 1, 6), (1, 3, 72), (2, 2, 32)]),
)
def test_sequences_of_unequal_lengths_continue_from_their_cache(dtype, stored, starts, lengths, sizes):
    kv_heads, _, width = sizes
    whole = [heads(1, start + sum(lengths), *sizes, dtype) for start in starts]
    cache = functional.attention_cache(len(starts), kv_heads, max(starts) + sum(lengths), width, stored, CPU)
    if stored != torch.float64:
        cache.fill_(torch.nan)  # the kernel's cache is never cleared
    for row, start in enumerate(starts):
        if start:
            functional.attention(
                *(each[:, :start] for each in whole[row]), 0.3, cache[row : row + 1], torch.tensor([0])
            )
    expected = [oracle(q[0], k[0].to(stored), v[0].to(stored), 0.3) for q, k, v in whole]
    for length in lengths:
        parts = [[each[:, start : start + length] for each in row] for row, start in zip(whole, starts, strict=True)]
        got = functional.attention(*map(torch.cat, zip(*parts, strict=True)), 0.3, cache, torch.tensor(starts))
        for row, start in enumerate(starts):
            assert_near(got[row], expected[row][start : start + length], 1e-2 if dtype == torch.bfloat16 else 1e-5)
        starts = [start + length for start in starts]


def test_a_step_has_the_same_bits_in_any_room():
    tensors, results = heads(1, 300, 2, 2, 16), []
    for room in (300, 2000):
        cache = functional.attention_cache(1, 2, room, 16, torch.float32, CPU)
        functional.attention(*(each[:, :-1] for each in tensors), None, cache, torch.tensor([0]))
        results.append(functional.attention(*(each[:, -1:] for each in tensors), None, cache, torch.tensor([299])))
    assert torch.equal(*results)


def test_a_group_larger_than_a_task_decodes():
    tensors, cache = heads(1, 1, 1, 100, 4), functional.attention_cache(1, 1, 1, 4, torch.float32, CPU).fill_(torch.nan)
    assert_near(functional.attention(*tensors, None, cache, torch.tensor([0])), tensors[2].expand(1, 1, 100, 4))


def test_what_would_reach_past_the_cache_is_refused():
    tensors, cache = heads(1, 2, 2, 1, 8), functional.attention_cache(1, 2, 64, 8, torch.float32, CPU)
    for starts in ([63], [-1], [0, 0]):
        with pytest.raises(ValueError, match="larger cache"):
            functional.attention(*tensors, None, cache, torch.tensor(starts))
    with pytest.raises(ValueError, match="use attention_cache"):
        functional.attention(*tensors, None, cache[:, :1], torch.tensor([0]))
    with pytest.raises(ValueError, match="give both"):
        functional.attention(*tensors, None, cache)
    with pytest.raises(ValueError, match="divisor of H"):
        functional.attention(torch.randn(1, 2, 3, 8), *tensors[1:])
