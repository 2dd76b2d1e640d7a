"""Where code may step outside the tensor program."""

from torch._compile import _disable_dynamo

# torch.compiler.disable, in the form that torch's optimisers use: it does not spend a second importing the compiler.
eager = _disable_dynamo
