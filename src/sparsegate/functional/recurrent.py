"""The steps of a recurrent mixer, over whole sequences or from the state that earlier tokens left.

Given a state, the B * L tokens continue its spans, the state moves past them, and no gradient is computed.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from sparsegate.functional.checks import without_autocast
from sparsegate.functional.fusion import can_fuse, untraced
from sparsegate.kernels.backends import has_cpu_kernels
from sparsegate.kernels.paging import RecurrentState, history_size, matrices_size

_CHUNK = 64
_NORM_EPS = 1e-6

_Scan = Callable[..., tuple[Tensor, Tensor]]
"""From a state [B, ...] and tensors [B, L, ...] to the result and the next state."""


def short_convolution(x: Tensor, weight: Tensor, state: RecurrentState | None = None) -> Tensor:
    """The SiLU of a causal convolution of each channel of x [B, L, C]. In weight [taps, C] the latest is last."""
    if x.dim() != 3 or weight.shape[1:] != x.shape[2:] or not len(weight):
        raise ValueError(f"x has shape {list(x.shape)} and weight {list(weight.shape)}; give [B, L, C] and [taps, C].")
    _check_state(x, state, history_size(*weight.shape))
    if _takes_kernel(state, x, weight):
        from sparsegate.kernels.cpu.recurrent import convolve

        return untraced(convolve)(x, weight, state).to(x.dtype)
    return _scan(partial(_convolve, weight), (len(weight) - 1, x.shape[2]), [x], state)


def gated_delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    beta_dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: RecurrentState | None = None,
) -> Tensor:
    """The gated delta rule (arXiv:2412.06464, eq. 10). Returns [B, L, H, value_dim].

    Each head has a matrix S. A token multiplies it by exp(-exp(a_log) * softplus(dt + dt_bias)), moves k S towards v
    by the share sigmoid(beta), and gives q S / sqrt(key_dim). Queries and keys are first scaled to length 1.

    Args:
        queries: [B, L, key_heads, key_dim], where key_heads divides H.
        keys: likewise.
        values: [B, L, H, value_dim].
        beta_dt: [B, L, 2 * H], each head's beta and then each head's dt.
        a_log: [H].
        dt_bias: [H].
    """
    tokens = queries, keys, values, beta_dt
    _check_rule(*tokens, a_log, dt_bias)
    shape = values.shape[2], keys.shape[3], values.shape[3]
    _check_state(values, state, matrices_size(*shape))
    if _takes_kernel(state, *tokens, a_log, dt_bias):
        from sparsegate.kernels.cpu.recurrent import delta_rule

        return untraced(delta_rule)(*tokens, a_log, dt_bias, _NORM_EPS, state).to(queries.dtype)
    return _scan(partial(_delta_rule, a_log, dt_bias), shape, tokens, state)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """A state is rounded anew by every token, so it is never kept in 16 bits."""
    return torch.promote_types(dtype, torch.float32)


def _takes_kernel(state: RecurrentState | None, *tensors: Tensor) -> bool:
    """The kernels order a state in their own way, so with one the choice rests on the device and the dtype alone."""
    if state is not None:
        return has_cpu_kernels(tensors[0].device, state_dtype(tensors[0].dtype))
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)) and can_fuse(*tensors)


def _check_rule(queries: Tensor, keys: Tensor, values: Tensor, beta_dt: Tensor, a_log: Tensor, dt_bias: Tensor) -> None:
    if not (
        keys.dim() == values.dim() == 4
        and queries.shape == keys.shape
        and keys.shape[2] * keys.shape[3]
        and values.shape[2] % keys.shape[2] == 0
        and values.shape[:2] == keys.shape[:2]
        and beta_dt.shape == (*keys.shape[:2], 2 * values.shape[2])
        and a_log.shape == dt_bias.shape == values.shape[2:3]
    ):
        shapes = [list(each.shape) for each in (queries, keys, values, beta_dt, a_log, dt_bias)]
        raise ValueError(
            f"The tensors have shapes {shapes}; give [B, L, key_heads, key_dim] twice with a divisor of H, "
            "[B, L, H, value_dim], [B, L, 2 * H], and [H] twice."
        )


def _check_state(x: Tensor, state: RecurrentState | None, size: int) -> None:
    if state is None:
        return
    spans = state.paged.spans
    if (count := sum(span.count for span in spans)) != x.shape[:2].numel():
        raise ValueError(f"The input has shape {list(x.shape)}, but the state's spans have {count} tokens; give those.")
    page = state.paged.page(spans[0], spans[0].start + spans[0].count - 1)
    dtype, wanted = state_dtype(x.dtype), state.offset + size
    if (page.dim(), page.dtype, page.device) != (1, dtype, x.device) or not 0 <= state.offset <= len(page) - size:
        raise ValueError(
            f"A page is {page.dtype} of shape {list(page.shape)}; give {wanted} or more numbers in {dtype}."
        )


def _scan(scan: _Scan, shape: tuple[int, ...], tensors: Sequence[Tensor], state: RecurrentState | None) -> Tensor:
    """Run the torch form of a step, whose state has that shape for one sequence."""
    first = tensors[0]
    wide = [each.to(state_dtype(first.dtype)) for each in tensors]
    zeros = wide[0].new_zeros(1, *shape)
    if state is None:
        with without_autocast(first.device):
            return scan(zeros.expand(len(first), *shape), *wide)[0].to(first.dtype)
    spans, size, outputs = state.paged.spans, zeros.numel(), []
    pieces = (each.flatten(0, 1)[None].split([span.count for span in spans], 1) for each in wide)
    with torch.no_grad(), without_autocast(first.device):
        for span, *rows in zip(spans, *pieces, strict=True):
            before = state.at(span, span.start - 1)[:size].view_as(zeros) if span.start else zeros
            out, after = scan(before, *rows)
            state.at(span, span.start + span.count - 1)[:size] = after.flatten()
            outputs.append(out[0])
    return torch.cat(outputs).unflatten(0, first.shape[:2]).to(first.dtype)


def _convolve(weight: Tensor, history: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    seen, length = torch.cat([history, x], 1), x.shape[1]
    terms = [seen[:, tap : tap + length] * row for tap, row in enumerate(weight.to(x.dtype))]
    return silu(sum(terms[1:], terms[0])), seen[:, length:]


def _delta_rule(
    a_log: Tensor, dt_bias: Tensor, matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, beta_dt: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk of tokens at a time, by matmuls (section 3.3 of the paper). Padding neither decays nor writes."""
    (_, length, heads, _), size = values.shape, max(min(values.shape[1], _CHUNK), 1)

    def chunks(x: Tensor) -> Tensor:
        """[B, L, H, N] -> [chunks, B, H, size, N]."""
        return pad(x, (0, 0, 0, 0, 0, -length % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    def unit(x: Tensor) -> Tensor:
        return (x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt()).repeat_interleave(heads // x.shape[2], 2)

    beta, dt = beta_dt.chunk(2, -1)
    log_decays = -a_log.to(dt.dtype).exp() * softplus(dt + dt_bias.to(dt.dtype))
    q, k, v = chunks(unit(queries) * keys.shape[3] ** -0.5), chunks(unit(keys)), chunks(values)
    beta, so_far = chunks(beta.sigmoid()[..., None]), chunks(log_decays[..., None]).cumsum(-2)
    between = (so_far - so_far.mT).tril().exp().tril()  # the decay from each token to each later one of its chunk
    # Each token writes its value less what the matrix gave for its key, which depends on the tokens before it.
    sides = beta * torch.cat([v, k * so_far.exp()], -1)
    solved = torch.linalg.solve_triangular(beta * k @ k.mT * between, sides, upper=False, unitriangular=True)
    parts = q * so_far.exp(), q @ k.mT * between, k * between[..., -1, :, None], so_far[..., -1:, :].exp()
    outputs = [values[:, :0]]
    for new, old, reads, scores, writes, decay in zip(*solved.tensor_split([v.shape[-1]], -1), *parts, strict=True):
        deltas = new - old @ matrices
        outputs.append((reads @ matrices + scores @ deltas).transpose(1, 2))
        matrices = matrices * decay + writes.mT @ deltas
    return torch.cat(outputs, 1)[:, :length], matrices
