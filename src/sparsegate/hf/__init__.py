"""sparsegate for transformers' models. Importing this registers `experts_implementation="sparsegate"`."""

from importlib.metadata import version
from importlib.util import find_spec

from torch.torch_version import TorchVersion

if missing := [name for name in ("transformers", "peft") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"Using a transformers model needs {' and '.join(missing)}; run: pip install 'sparsegate[hf]'", name=missing[0]
    )
# An install without the extra may lie beside any version.
if TorchVersion(version("transformers")) < "5.26":
    raise ImportError(
        f"Using a transformers model needs transformers 5.26 or later, not {version('transformers')}; "
        "run: pip install 'sparsegate[hf]'"
    )

from sparsegate.hf import backend
from sparsegate.hf.balancing import Balancer, balance
from sparsegate.hf.checkpoints import load
from sparsegate.hf.hooks import record_routes, replay_routes
from sparsegate.hf.introspection import freeze
from sparsegate.hf.language_model import CausalLM
from sparsegate.hf.linears import use_fast_linears
from sparsegate.hf.lora import add_lora, fuse_lora, load_lora
from sparsegate.hf.quantization import quantize_experts

__all__ = [
    "Balancer",
    "CausalLM",
    "add_lora",
    "balance",
    "freeze",
    "fuse_lora",
    "load",
    "load_lora",
    "quantize_experts",
    "record_routes",
    "replay_routes",
    "use_fast_linears",
]

backend.register()
