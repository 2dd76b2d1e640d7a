import json
import math

import pytest
import torch

from sparsegate.models import Decoder
from sparsegate.training import Settings, evaluate


@pytest.fixture
def model(small, tokenizer):
    return Decoder(Settings.of(small | {"preset": "switch"}).decoder_config(tokenizer.vocab_size, 16), tokenizer)


@pytest.mark.parametrize(("context", "limit"), [(None, None), (7, None), (7, 3), (500, None)])
def test_the_loss_is_that_of_consecutive_windows_of_each_document(model, tokenizer, tmp_path, context, limit):
    documents = ["The cat sees the dog.\n" * 9, "x", "The owl fears the hen, and so on and so forth."]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    result = evaluate(model, [tmp_path], context, limit)
    assert model.training

    windows = [w for text in documents for w in torch.tensor(tokenizer.encode(text)).split(context or 16) if len(w) > 1]
    windows = windows[:limit]
    model.eval()
    nats = sum(
        torch.nn.functional.cross_entropy(model(w[None])[0, :-1], w[1:], reduction="sum").item() for w in windows
    )
    assert result.tokens == sum(len(window) - 1 for window in windows)
    assert result.loss == pytest.approx(nats / result.tokens, rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    size = sum(len(tokenizer.decode(window[1:].tolist())) for window in windows)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / size, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"), [({}, "nothing to score"), ({"context": 1}, "context=1"), ({"windows": 0}, "windows=0")]
)
def test_a_request_that_scores_nothing_is_refused(model, tmp_path, options, message):
    (tmp_path / "a.txt").write_text("x")
    with pytest.raises(ValueError, match=message):
        evaluate(model, [tmp_path], **options)
