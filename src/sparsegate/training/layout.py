"""How a run is spread over the processes that it was started with."""

import math

from sparsegate.checkpoints import Checkpoint, Source
from sparsegate.models import DecoderConfig
from sparsegate.parallel.sharding import check_divides
from sparsegate.training.settings import Settings


def expert_ranks(settings: Settings, ranks: int) -> int:
    """Choose over how many of the ranks a layer's experts are spread, or refuse a layout that cannot work."""
    asked = settings.expert_parallel
    if asked and ranks % asked:
        raise ValueError(
            f"expert_parallel={asked} does not divide the {ranks} process(es) of this run; start a multiple of "
            f"{asked}, as in: torchrun --nproc-per-node {asked} -m sparsegate train ..."
        )
    if ranks == 1:
        return 1
    config = our_config(settings)
    if settings.fsdp and (settings.lora or config is None):
        raise ValueError("fsdp=true is for training all of a model of sparsegate's own format; leave it out.")
    if config is None:
        obstacle = (
            f"{settings.from_model} runs in transformers, whose experts are not sharded; leave it out, or first "
            "convert the model with sparsegate.load(name).save(folder)"
        )
    elif config.moe is None or len(set(config.dense_layers)) == config.num_layers:
        obstacle = "a dense model has no experts; leave it out"
    elif settings.quantize:
        obstacle = "quantising on load takes all the experts to each rank; store the base with `sparsegate quantize`"
    else:
        check_divides(config.moe.num_experts, asked or 1)
        return asked or math.gcd(ranks, config.moe.num_experts)
    if asked and asked > 1:
        raise ValueError(f"expert_parallel={asked} cannot apply, because {obstacle}.")
    return 1


def our_config(settings: Settings) -> DecoderConfig | None:
    """Describe the run's model, unless it will run in transformers."""
    if settings.from_model is None:
        return settings.decoder_config(settings.vocab_size, settings.context)
    source = Source(settings.from_model)
    return Checkpoint(source).config if source.is_ours else None
