"""The engine behind all generation: continuous batching over paged state, with prefix caching.

request      one prompt's way through, with `sampling` and its `detokenizer`
scheduler    `Engine`, which chooses each pass's tokens
cache        pages for the running requests, within a budget; `prefixes` keeps them for later ones
runner       a pass of our decoder, through a graph where it can; `guards` notice that the model has changed
fallback     the cache and the passes of any other model
"""

from sparsegate.models.engine.request import Output, Request, Speed
from sparsegate.models.engine.sampling import Logprobs, Sampling
from sparsegate.models.engine.scheduler import Engine

__all__ = ["Engine", "Logprobs", "Output", "Request", "Sampling", "Speed"]
