import importlib
import sys

import pytest

import sparsegate.hf


@pytest.mark.parametrize("name", ["transformers", "peft"])
def test_a_missing_package_is_named_with_the_extra_that_brings_it(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {name}; run: pip install 'sparsegate\[hf\]'"):
        importlib.reload(sparsegate.hf)


def test_a_transformers_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "5.25.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.26 or later, not 5\.25\.0; run: pip install"):
        importlib.reload(sparsegate.hf)
