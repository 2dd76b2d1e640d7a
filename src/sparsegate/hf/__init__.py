"""sparsegate for transformers' models. Importing this registers `experts_implementation="sparsegate"`."""

from importlib.util import find_spec

if missing := [name for name in ("transformers", "peft") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"Using a transformers model needs {' and '.join(missing)}; run: pip install 'sparsegate[hf]'", name=missing[0]
    )

from sparsegate.hf import backend

backend.register()
