import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from sparsegate.models.tensors import LazyTensor, TensorSpec, read_safetensors, write_safetensors

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.uint8])
SPECS = st.lists(st.tuples(st.lists(st.integers(0, 5), max_size=3), DTYPES), max_size=5)


def drawn(specs):
    return {f"é{i}": (torch.rand(shape) * 99).to(dtype) for i, (shape, dtype) in enumerate(specs)}


@given(SPECS)
def test_the_library_reads_what_is_written_in_pieces(tmp_path_factory, specs):
    tensors, file = drawn(specs), tmp_path_factory.mktemp("written") / "weights"
    lazy = {
        name: LazyTensor(TensorSpec.of(each), lambda x=each: x.flatten().split(2)) for name, each in tensors.items()
    }
    write_safetensors(file, lazy, {})
    assert_close(load_file(file), tensors, rtol=0, atol=0)
    assert_close({name: each.read() for name, each in lazy.items()}, tensors, rtol=0, atol=0)


@given(SPECS, st.sampled_from([LazyTensor.read, LazyTensor.map]))
def test_what_the_library_writes_is_read(tmp_path_factory, specs, get):
    tensors, file = drawn(specs), tmp_path_factory.mktemp("read") / "weights"
    save_file(tensors, file, {"a": "b"})
    lazy, metadata = read_safetensors(file)
    assert_close({name: get(each) for name, each in lazy.items()}, tensors, rtol=0, atol=0)
    assert metadata == {"a": "b"}


@pytest.mark.parametrize("has_preadv", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_parts_are_joined_in_order(dtype, has_preadv, tmp_path, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    a, b = torch.randn(700, 1024), torch.randn(3, 1024)
    save_file({"a": a, "b": b}, tmp_path / "weights")
    lazy, _ = read_safetensors(tmp_path / "weights")
    joined = LazyTensor.cat([lazy["b"], lazy["a"]], TensorSpec((703, 1024), dtype))
    assert_close(joined.read(), torch.cat([b, a]).to(dtype), rtol=0, atol=0)


@pytest.mark.skipif(os.name != "posix", reason="replaces an open file")
def test_an_open_file_may_be_replaced_but_not_written_into(tmp_path):
    for value in (1, 2):
        save_file({"a": torch.full((4,), value)}, tmp_path / str(value))
    first, second = (read_safetensors(tmp_path / name)[0]["a"] for name in "12")
    (tmp_path / "2").replace(tmp_path / "1")
    assert first.read().tolist() == [1] * 4
    (tmp_path / "1").write_bytes(b"short")
    with pytest.raises(ValueError, match="changed while it was being read"):
        second.read()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"w": {"format": "int4", "shape": [2, 256]}}, "not the int4 tensor of shape"),
        ({"other": {"format": "int4", "shape": [2, 128]}}, "its other is not"),
        ({"w": {"format": "int3", "shape": [2, 128]}}, "unknown quantisation 'int3'"),
        ({"w": {"format": "int4", "shape": []}}, "at least 1 item"),
    ],
)
def test_a_header_that_misdescribes_a_quantised_tensor_is_refused(tmp_path, entries, message):
    blocks = LazyTensor.of(torch.zeros(2, 66, dtype=torch.uint8))
    write_safetensors(tmp_path / "file", {"w": blocks}, {"quantized": json.dumps(entries)})
    with pytest.raises(ValueError, match=message):
        read_safetensors(tmp_path / "file")
