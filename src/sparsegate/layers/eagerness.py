"""Where code may step outside the tensor program."""

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

# torch.compiler.disable, in the form that torch's optimisers use: it does not spend a second importing the compiler.
eager = _disable_dynamo


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at a tensor's values without stalling a device or breaking a compiled graph."""
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()
