"""Hooks that give each MoE layer of a transformers model the `Ledger` and the `Tape` that our own layers have.

They are installed on first use and then stay, idle, because a checkpointed backward pass may need them later.
"""

from collections import defaultdict
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from sparsegate.hf.introspection import Block, find_blocks, is_experts, pretrained, probing
from sparsegate.hf.routers import Formula, expert_scales, read_formula, routing_bias
from sparsegate.layers import Balancing, Ledger, MoE, Routes, Routing, Tape, Tokens, Totals, replay
from sparsegate.layers.recomputation import PassLocal

_LAYERS = "_sparsegate_layers"


class Call(NamedTuple):
    args: tuple[Any, ...]
    output: Any


class Layout(NamedTuple):
    """The shape and the attention mask of a pass, which an MoE layer is never shown."""

    sequences: int
    length: int
    mask: Any

    def tokens(self, rows: Tensor) -> Tokens:
        sequences, length, mask = self
        if len(rows) != sequences * length:
            raise ValueError(
                f"An MoE layer got {len(rows)} tokens, but the model's latest input had {sequences} x {length}, so "
                "padding cannot be told from text; call the whole model, on text alone."
            )
        if mask is None:
            return Tokens(sequences, length)
        if isinstance(mask, Tensor) and mask.dim() == 2:
            real = mask[:, -length:] != 0
        elif isinstance(mask, Tensor) and mask.shape[2:] == (length, length):
            itself = mask[:, 0].diagonal(dim1=1, dim2=2).expand(sequences, -1)  # a real token attends to itself
            real = itself == 0 if mask.is_floating_point() else itself != 0
        else:
            raise ValueError(
                "The attention mask is in a prepared form that does not show the padding; "
                "pass a [batch, length] mask, and generate with the default cache."
            )
        return Tokens.of((sequences, length), real.to(rows.device))


class LayerAdapter:
    """Adapts one MoE layer. With no `formula` its router could not be read, and its routes can only be recorded."""

    def __init__(self, block: Block, layout: PassLocal[Layout], calls: dict[nn.Module | None, list[Call]]) -> None:
        """The calls are those of one trial pass."""
        self.block, self.experts, self.layout = block, block.experts, layout
        self.calls = len(calls[block.experts])  # a looped model runs its layers several times
        _, expert_ids, weights = calls[block.experts][0].args
        self.tape = Tape(len(block.experts.down_proj), expert_ids.shape[1])
        self.ledger, self.is_balanced = Ledger(self.tape.num_experts, Balancing()), False
        self.formula: Formula | None = None
        self.is_hash = False
        block.experts.register_forward_pre_hook(self._before_experts)
        if block.router is not None and calls[block.router]:
            args, output = calls[block.router][0]
            self.is_hash = any(isinstance(each, Tensor) and not each.is_floating_point() for each in args)
            if isinstance(output, tuple) and len(output) == 3 and output[1] is weights and output[2] is expert_ids:
                self.formula = read_formula(block.router, args, self.tape.num_experts)
                block.router.register_forward_hook(self._after_router)

    def balance(self, settings: Balancing | None) -> None:
        """Start a new ledger with these settings, or with None stop keeping one."""
        self.ledger, self.is_balanced = Ledger(self.tape.num_experts, settings or Balancing()), settings is not None
        if self.ledger.settings.bias_rate and (bias := routing_bias(self.block)) is not None and bias.itemsize < 4:
            bias.data = bias.data.float()  # `model.to(bfloat16)` narrows it, and its steps would round away

    def settle(self, totals: Totals) -> None:
        bias = routing_bias(self.block)
        if bias is not None and self.ledger.settings.bias_rate:
            totals.move_bias(bias, self.ledger.settings.bias_rate)

    def _after_router(self, router: nn.Module, args: tuple[Any, ...], output: tuple[Tensor, ...]) -> Any:
        replays = self.tape.replay.is_in_use
        if self.formula is None or not (self.is_balanced or replays):
            return None
        layout = self.layout.get()  # without gradients too, since reentrant checkpointing repeats such a pass
        learning = self.is_balanced and any(self.ledger.follows(each, args[0]) for each in (router, self.block.module))
        if not (learning or replays):
            return None
        first, weights, expert_ids = output
        tokens = layout.tokens(first)
        if replays and (replayed := self.tape.read(tokens, first.device)):
            expert_ids = replayed.picks.clamp(max=self.tape.num_experts - 1)
            weights = self.formula.weights(first, expert_ids, expert_scales(router)).to(weights.dtype)
            weights = weights.where(replayed.expert_ids < self.tape.num_experts, 0)
        if learning:
            # Attention can leave NaN in padding, and even a zero gradient times NaN would spoil the router.
            real = first if tokens.mask is None else first.where(tokens.mask[:, None], 0)
            routing = Routing(expert_ids, weights, self.formula.logits(real), self.formula.probabilities(real))
            weights = self.ledger.track(routing, tokens)
        return first, weights, expert_ids

    def _before_experts(self, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not self.tape.observers:
            return
        x, expert_ids, weights = args
        if self.formula is None:  # the families that skip experts, by a weight of zero, are among these
            expert_ids = expert_ids.where(weights != 0, self.tape.num_experts)
        # Only a recording needs the padding, which not every mask shows.
        tokens = self.layout.get().tokens(x) if self.tape.is_recorded else Tokens(1, len(x))
        self.tape.write(Routing(expert_ids, weights), tokens, x)


def layers_of(model: nn.Module) -> list[LayerAdapter]:
    """The adapters of the MoE layers that text goes through, in order."""
    core = pretrained(model)
    if _LAYERS not in vars(core):
        vars(core)[_LAYERS] = _install(core)
    return vars(core)[_LAYERS]


def moe_layers(model: nn.Module) -> list[MoE | LayerAdapter]:
    """Our own layers and the adapters of transformers', in the order of the model's modules. There is at least one."""
    modules = list(model.modules())
    found: dict[nn.Module, MoE | LayerAdapter] = {each: each for each in modules if isinstance(each, MoE)}
    if not found or any(map(is_experts, modules)):
        found |= {layer.experts: layer for layer in layers_of(model)}
    return [found[each] for each in modules if each in found]


def readable_layers_of(model: nn.Module, purpose: str) -> list[MoE | LayerAdapter]:
    layers = moe_layers(model)
    for layer in layers:
        if isinstance(layer, LayerAdapter) and layer.formula is None:
            raise ValueError(
                f"Cannot {purpose} {type(pretrained(model)).__name__}: the router of {layer.block.name} cannot be read "
                "exactly. That needs routing weights that are the chosen experts' softmax or sigmoid scores, scaled or "
                "normalised over two or more, and that reach the experts unchanged. Use the model without it."
            )
    return layers


def record_routes(model: nn.Module) -> AbstractContextManager[Routes]:
    """`layers.record_routes` for a transformers model. It takes the padding from `attention_mask`."""
    return replay.record_routes(model, tapes=_tapes(moe_layers(model)))


def replay_routes(model: nn.Module, routes: Routes) -> AbstractContextManager[None]:
    """`layers.replay_routes` for a transformers model. It takes the padding from `attention_mask`."""
    return replay.replay_routes(model, routes, tapes=_tapes(readable_layers_of(model, "replay routes in")))


def _tapes(layers: list[MoE | LayerAdapter]) -> list[Tape]:
    for layer in layers:
        if isinstance(layer, LayerAdapter) and layer.calls > 1:
            raise ValueError(
                f"{layer.block.name} runs {layer.calls} times a pass, but routes hold one choice for each token and "
                "layer; read its routes with sparsegate.routes.watch_routes."
            )
    return [layer.tape for layer in layers]


def _install(core: Any) -> list[LayerAdapter]:
    blocks, layout = find_blocks(core), PassLocal(Layout(0, 0, None))
    calls: dict[nn.Module | None, list[Call]] = defaultdict(list)
    with probing(core) as ids:
        with ExitStack() as hooks:
            for module in filter(None, (each for block in blocks for each in (block.router, block.experts))):
                hooks.enter_context(module.register_forward_hook(lambda each, *call: calls[each].append(Call(*call))))
            core(input_ids=ids, use_cache=False)
        layers = [LayerAdapter(each, layout, calls) for each in blocks if calls[each.experts]]
    if not layers:
        raise ValueError(f"Text reaches none of the MoE layers of {type(core).__name__}; use a language model.")
    # The inner models, because PEFT bypasses the hooks of the outermost.
    decoders = _models_around(core, layers[0].block) or [core]
    for decoder in decoders:
        decoder.register_forward_pre_hook(partial(_before_decoder, layout, decoder is decoders[-1]), with_kwargs=True)
    return layers


def _before_decoder(
    layout: PassLocal[Layout], is_outermost: bool, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if not is_outermost and isinstance(kwargs.get("attention_mask"), dict):
        return  # the multimodal model around it made a mask for each kind of layer, from one that we have seen
    inputs = args[0] if args else kwargs.get("input_ids")
    inputs = kwargs.get("inputs_embeds") if inputs is None else inputs
    if inputs is not None:  # or else the decoder will say what is missing
        layout.set(Layout(inputs.shape[0], inputs.shape[1], args[1] if len(args) > 1 else kwargs.get("attention_mask")))


def _models_around(core: nn.Module, block: Block) -> list[nn.Module]:
    """The transformers models that hold the block's experts, from the innermost outwards."""
    name, found = block.name, []
    while name := name.rpartition(".")[0]:
        if isinstance(module := core.get_submodule(name), PreTrainedModel):
            found.append(module)
    return found
