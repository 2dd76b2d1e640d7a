"""Small models for the engine's tests, and the full pass that they are held to."""

import torch
from torch import nn

from sparsegate.kernels.paging import PAGE
from sparsegate.layers import MoEConfig
from sparsegate.models import Decoder, DecoderConfig, Sampling
from sparsegate.models.mixer import Mixer, StateSpec

VOCAB = 50


class MovingAverage(Mixer):
    """A recurrent mixer: each token's output is a decaying sum of the inputs so far."""

    def __init__(self, width):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(width) / 10 + 0.89)

    def state_spec(self, dtype, device, narrow):
        return StateSpec(tuple(self.decay.shape), dtype, recurrent=True)

    def forward(self, x, positions, state=None):
        if state is None:
            return torch.stack([self._scan(row, 0) for row in x])
        outputs = []
        for span, rows in zip(state.spans, x.flatten(0, 1).split([span.count for span in state.spans]), strict=True):
            outputs.append(self._scan(rows, state.page(span, span.start - 1) if span.start else 0))
            state.page(span, span.start + span.count - 1).copy_(outputs[-1][-1])
        return torch.cat(outputs).view(x.shape)

    def _scan(self, rows, total):
        return torch.stack([total := total * self.decay + row * (1 - self.decay) for row in rows])


def decoder(settings=None, moe=None, width=32, mixers=(None, None), attention=None):
    """`mixers` has a window, None or "recurrent" for each layer."""
    moe = MoEConfig(d_model=width, d_expert=width, num_experts=6, **{"top_k": 3} | (moe or {}))
    sizes = {"vocab_size": VOCAB, "max_length": 20 * PAGE, "num_layers": len(mixers), "num_heads": 4, "num_kv_heads": 2}
    config = DecoderConfig(**sizes | (settings or {}), d_model=width, d_ff=width, moe=moe).model_dump()
    for layer, mixer in zip(config["layers"], mixers, strict=True):
        layer["mixer"] |= {"window": None if mixer == "recurrent" else mixer} | (attention or {})
    model = Decoder(DecoderConfig(**config))
    for weight in model.parameters():
        if weight.dim() == 1:
            nn.init.uniform_(weight, 0.5, 1.5)
        elif not weight.any():
            nn.init.normal_(weight)
    for block, mixer in zip(model.blocks, mixers, strict=True):
        if mixer == "recurrent":
            block.attention = MovingAverage(width)
    return model.eval()


class Opaque(nn.Module):
    """A model that keeps its own cache, as one of transformers does."""

    def __init__(self, model):
        super().__init__()
        self.model, self.tokenizer = model, model.tokenizer
        self.max_length, self.vocab_size = model.max_length, model.vocab_size

    def forward(self, ids):
        return self.model(ids)

    def next_logits(self, ids, cache=None):
        whole = ids if cache is None else torch.cat([cache, ids], 1)
        return self(whole)[:, -1], whole


class Scripted(nn.Module):
    """Says the given tokens, whatever it is shown."""

    max_length = 200

    def __init__(self, ids, tokenizer):
        super().__init__()
        self.tokenizer, self.vocab_size, self.shown = tokenizer, tokenizer.vocab_size, []
        self.logits = nn.Parameter(nn.functional.one_hot(torch.tensor([*ids, 0]), self.vocab_size).float())

    def next_logits(self, ids, cache=None):
        self.shown.append(ids[0].tolist())
        step = cache + 1 if cache is not None and ids.shape[1] == 1 else 0
        return self.logits[step].expand(len(ids), -1), step


def start(engine, prompt, count=8, **sampling):
    """Add a request for some tokens, or for so many random ones."""
    prompt = torch.randint(VOCAB, (prompt,)).tolist() if isinstance(prompt, int) else prompt
    return engine.add(prompt, count, Sampling(**{"temperature": 1, "seed": 0, "logprobs": 3} | sampling), end_ids=())


def finish(engine):
    while engine.step():
        pass


def assert_as_a_full_pass(model, request, since=0, tolerance=1e-4):
    """Each token of the reply had the log-probabilities that a pass with no cache gives."""
    assert len(request.ids) > since
    with torch.no_grad():
        logits = model(torch.tensor([request.prompt + request.ids]))[0, len(request.prompt) - 1 : -1]
    for token, got, expected in list(zip(request.ids, request.logprobs, logits.log_softmax(-1), strict=True))[since:]:
        wanted = expected[[token, *got.top]].float()
        torch.testing.assert_close(torch.tensor([got.chosen, *got.top.values()]), wanted, rtol=0, atol=tolerance)
