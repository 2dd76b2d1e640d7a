"""Our balancing in place of transformers' auxiliary loss, for a plain loop and for `Trainer`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import TrainerCallback

from sparsegate import layers
from sparsegate.hf.hooks import LayerAdapter, readable_layers_of
from sparsegate.hf.routers import routing_bias
from sparsegate.layers import Balancing, MoE
from sparsegate.layers.ledger import DATA_PARALLEL
from sparsegate.layers.validation import validate

_COEFFICIENT = "router_aux_loss_coef"


class Balancer(layers.Balancer):
    """`sparsegate.Balancer` for a transformers model, whose own auxiliary loss it switches off until `close`.

        balancer = Balancer(model, optimizer)
        balancer.attach(model(**batch).loss).backward()
        optimizer.step()

    Each layer gets a balance loss of its own, without the padding that `attention_mask` marks. In a family with routing
    biases these move too, unless the router is frozen or the model has adapters, whose files could not hold them.
    A `sparsegate.MoE` in the model is served too, by its own settings.

    Args:
        group: The ranks that share a batch. The default is all of them, if torch.distributed is initialised.
        settings: Fields of `sparsegate.layers.Balancing`, such as `balance_loss`, `z_loss` or `bias_rate`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        *,
        group: dist.ProcessGroup | None = None,
        **settings: Any,
    ) -> None:
        found = _layers_to_balance(model, settings)
        self._adapters = [layer for layer in found if isinstance(layer, LayerAdapter)]
        for layer, each in zip(self._adapters, _settings_by_layer(model, self._adapters, settings), strict=True):
            layer.balance(each)
        self._ledgers = [layer.ledger for layer in self._adapters]
        self._owners = [vars(module) for module in model.modules() if _COEFFICIENT in vars(module)]
        for owner in self._owners:
            owner.setdefault(f"_own_{_COEFFICIENT}", owner[_COEFFICIENT])
            owner[_COEFFICIENT] = 0.0
        super().__init__(model, optimizer, group=group, layers=found)

    def close(self) -> None:
        """Let go of the optimiser, and give the model its own auxiliary loss back."""
        super().close()
        if all(layer.ledger is ledger for layer, ledger in zip(self._adapters, self._ledgers, strict=True)):
            for layer in self._adapters:
                layer.balance(None)
            for owner in self._owners:
                owner[_COEFFICIENT] = owner.pop(f"_own_{_COEFFICIENT}")


def _layers_to_balance(model: nn.Module, settings: dict[str, Any]) -> list[MoE | LayerAdapter]:
    found = readable_layers_of(model, "balance")
    validate(Balancing, settings)
    if settings and not any(isinstance(layer, LayerAdapter) for layer in found):
        name = next(iter(settings))
        raise ValueError(f"{name} would not apply, as a sparsegate.MoE has its own settings; build it with {name}=.")
    return found


def _settings_by_layer(model: nn.Module, adapters: list[LayerAdapter], given: dict[str, Any]) -> list[Balancing]:
    adapted = any(isinstance(module, BaseTunerLayer) for module in model.modules())
    chosen = []
    for layer in adapters:
        biased = routing_bias(layer.block) is not None
        learns = layer.block.router is not None and any(each.requires_grad for each in layer.block.router.parameters())
        settings = validate(Balancing, Balancing.for_fine_tuning(biased).model_dump() | given)
        if not (biased and learns and not adapted):
            settings = settings.model_copy(update={"bias_rate": 0.0})
        chosen.append(Balancing() if layer.is_hash else settings)  # no loss can change a choice made by token id
    if given.get("bias_rate") and not any(settings.bias_rate for settings in chosen):
        raise ValueError(
            f"bias_rate={given['bias_rate']} would move nothing: the model has no routing biases, its routers are "
            "frozen, or it has adapters, whose files could not hold the biases. Leave it out."
        )
    return chosen


def balance(trainer: Any, **settings: Any) -> "TrainerBalancer":
    """Make a `transformers.Trainer` train with a `Balancer`, which takes these settings."""
    _layers_to_balance(trainer.model, settings)
    if trainer.args.n_gpu > 1:
        raise ValueError(f"The Trainer would run on {trainer.args.n_gpu} GPUs from one process. {DATA_PARALLEL}")
    trainer.remove_callback(TrainerBalancer)
    callback = TrainerBalancer(trainer, settings)
    trainer.add_callback(callback)
    return callback


class TrainerBalancer(TrainerCallback):  # type: ignore[misc]
    """Keeps a `Balancer` for as long as a `Trainer` trains, and attaches whatever loss the trainer computes."""

    def __init__(self, trainer: Any, settings: dict[str, Any]) -> None:
        self._trainer, self._settings = trainer, settings
        self._balancer: Balancer | None = None

    def metrics(self) -> list[dict[str, Any]]:
        """`Balancer.metrics` for the latest step."""
        return self._balancer.metrics() if self._balancer else []

    def on_train_begin(self, *_: Any, model: nn.Module, optimizer: torch.optim.Optimizer, **__: Any) -> None:
        balancer = self._balancer = Balancer(model, optimizer, **self._settings)
        accelerator = self._trainer.accelerator

        def backward(loss: Tensor, **options: Any) -> None:
            # By now the loss is this batch's share of the step, however the trainer scaled it.
            share = 1 / self._trainer.current_gradient_accumulation_steps
            type(accelerator).backward(accelerator, balancer.attach(loss, scaled_by=share), **options)

        accelerator.backward = backward  # no callback comes between a trainer's loss and its backward pass

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._balancer is not None:
            self._balancer.close()
            del self._trainer.accelerator.backward
