import unicodedata

from hypothesis import example, given
from hypothesis import strategies as st

from sparsegate.models import Tokenizer


@given(st.text(), st.integers(0, 20))
@example("cafe\u0301", 3)
def test_any_text_survives_and_its_bytes_are_counted_at_any_cut(tokenizer, text, cut):
    ids = tokenizer.encode(text)
    text = unicodedata.normalize("NFC", text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.count_bytes(ids[:cut]) + tokenizer.count_bytes(ids[cut:]) == len(text.encode())


def test_a_stored_truncation_does_not_cut_text(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    truncating = Tokenizer.load(tmp_path)
    truncating.backend.enable_truncation(4)
    truncating.backend.save(str(tmp_path / "tokenizer.json"))
    loaded = Tokenizer.load(tmp_path / "tokenizer.json")
    assert loaded.encode("a b c d e f g") == tokenizer.encode("a b c d e f g")
    assert loaded.end_ids == tokenizer.end_ids
