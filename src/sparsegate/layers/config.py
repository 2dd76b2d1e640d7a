"""The description of a layer: frozen, validated, and the same after a trip through JSON."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sparsegate.layers.presets import preset_settings
from sparsegate.layers.validation import validate

RouterName = Literal["token-choice", "sinkhorn", "noisy", "hierarchical", "expert-choice", "hash", "custom"]
Share = Annotated[float, Field(ge=0, lt=1)]

LOSSES = ("balance_loss", "z_loss", "importance_loss", "load_loss", "device_loss")

_SELECTION = ("score", "selection_bias", "num_groups")
_FULL_SCORES = ("balance_loss", "z_loss", "device_loss")
# What each router has no use for. Such a setting is refused rather than ignored.
_UNUSED: dict[str, tuple[str, ...]] = {
    "token-choice": ("load_loss",),
    "sinkhorn": ("load_loss", "selection_bias", "num_groups"),
    "noisy": _SELECTION,
    "hierarchical": ("score", "selection_bias", *_FULL_SCORES),
    "expert-choice": (*_SELECTION, "load_loss", "balance_loss", "device_loss", "capacity_group", "skip_below"),
    "hash": (*_SELECTION, *LOSSES, "jitter"),
    "custom": (),
}


class Balancing(BaseModel):
    """How training keeps a layer's experts evenly used. Each `*_loss` is a coefficient, applied per layer."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    balance_loss: NonNegativeFloat = 0.0
    balance_scope: Literal["sequence", "micro-batch", "global-batch"] = "micro-batch"
    # The choices that the balance loss counts: all of a token's, its first, or the K with the largest logits,
    # whatever a bias, groups, noise or Sinkhorn made of them.
    balance_counts: Literal["all", "first", "top"] = "all"
    z_loss: NonNegativeFloat = 0.0
    importance_loss: NonNegativeFloat = 0.0
    load_loss: NonNegativeFloat = 0.0
    device_loss: NonNegativeFloat = 0.0
    num_devices: PositiveInt = 1
    bias_rate: NonNegativeFloat = 0.0

    @staticmethod
    def for_fine_tuning(has_bias: bool) -> "Balancing":
        """The defaults for a published checkpoint. With routing biases they are DeepSeek-V3's."""
        if has_bias:
            return Balancing(balance_loss=1e-4, balance_scope="sequence", bias_rate=1e-3)
        return Balancing(balance_loss=1e-3)

    @property
    def coefficients(self) -> dict[str, float]:
        """The losses that are switched on."""
        return {name: getattr(self, name) for name in LOSSES if getattr(self, name)}


class _Outline(BaseModel):
    """The settings on which the defaults of the others depend."""

    d_model: PositiveInt
    d_expert: PositiveInt
    num_experts: PositiveInt
    top_k: PositiveInt
    router: RouterName = "token-choice"
    num_groups: PositiveInt = 1


def _squarest_groups(experts: int, top_k: int) -> int:
    """The split nearest a square, which makes two levels cheapest, whose groups still hold their share of choices."""
    each = top_k // math.gcd(top_k, 2)
    return max((n for n in range(2, math.isqrt(experts) + 1) if experts % n == 0 and experts // n >= each), default=1)


class MoEConfig(Balancing, _Outline):
    """Everything that defines an `MoE` layer but its weights. docs/layer.md describes each setting.

    Defaults that depend on other settings are resolved on construction, so a dump states all of them.
    """

    activation: Literal["swiglu", "geglu", "relu", "gelu", "relu2", "linear"] = "swiglu"
    expert_dropout: Share = 0.0
    shared_experts: NonNegativeInt = 0
    d_shared: PositiveInt = 1  # resolved: d_expert
    shared_gate: bool = False

    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False  # resolved: top_k > 1
    routed_scale: PositiveFloat = 1.0
    jitter: Share = 0.0
    selection_bias: bool = False  # resolved: bias_rate > 0
    top_groups: PositiveInt = 1  # resolved: half of the groups; two for the hierarchical router

    causal: bool = True
    capacity_factor: PositiveFloat | None = None
    eval_capacity_factor: PositiveFloat | None = None
    capacity_group: PositiveInt | None = None
    drop_order: Literal["position", "rank", "priority"] = "position"
    skip_below: Annotated[float, Field(gt=0, le=1)] | None = None
    skipped_fill_slots: bool = False

    init_std: PositiveFloat | None = None
    init_scale: PositiveFloat | None = None  # resolved: 0.3 unless init_std is set
    init_cutoff: PositiveFloat | None = None

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """The settings of a published method. `d_model` and `d_expert` are required; any keyword overrides it."""
        return validate(cls, preset_settings(name, overrides))

    @property
    def gated(self) -> bool:
        """Whether an expert's `up` matrix has 2F rows."""
        return self.activation in ("swiglu", "geglu")

    @property
    def experts_per_token(self) -> float:
        """The mean number of routed experts that a token uses, before any drops."""
        if self.router == "expert-choice":
            return min(self.top_k * (self.capacity_factor or 1.0), float(self.num_experts))
        return float(self.top_k)

    @property
    def expert_parameters(self) -> int:
        """The parameters of one routed expert."""
        return (3 if self.gated else 2) * self.d_model * self.d_expert

    @property
    def total_parameters(self) -> int:
        """The parameters of the layer. Those of a custom router are not known, and not included."""
        router_rows = {
            "noisy": 2 * self.num_experts,
            "hierarchical": 2 * (self.num_experts + self.num_groups),
            "hash": 0,
            "custom": 0,
        }.get(self.router, self.num_experts)
        shared = self.expert_parameters // self.d_expert * self.shared_experts * self.d_shared
        return self.num_experts * self.expert_parameters + shared + (router_rows + self.shared_gate) * self.d_model

    @property
    def active_parameters(self) -> int:
        """The total, less the routed experts that the average token does not use."""
        return self.total_parameters - round((self.num_experts - self.experts_per_token) * self.expert_parameters)

    @property
    def sees_later_tokens(self) -> bool:
        """Whether, in training, a token's route can depend on the tokens after it."""
        if self.router in ("expert-choice", "sinkhorn"):
            return True
        reorders = self.drop_order == "priority" or (self.drop_order == "rank" and self.top_k > 1)
        return self.capacity_factor is not None and reorders

    @model_validator(mode="before")
    @classmethod
    def _resolve_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("top_k", 0) is None:
            given = {**given, "top_k": given.get("num_experts")}
        outline = _Outline.model_validate({k: v for k, v in given.items() if v is not None})
        groups, top_groups = outline.num_groups, max(outline.num_groups // 2, 1)
        if outline.router == "hierarchical":
            if given.get("num_groups") is None:
                groups = _squarest_groups(outline.num_experts, outline.top_k)
            top_groups = math.gcd(outline.top_k, min(groups, 2))
        unused = _UNUSED[outline.router]
        defaults = {
            "d_shared": outline.d_expert,
            # A single renormalised weight is always 1, which would leave the router without a gradient.
            "renormalize": outline.top_k > 1 and outline.router != "expert-choice",
            "selection_bias": bool(given.get("bias_rate")),
            "num_groups": groups,
            "top_groups": top_groups,
            "balance_loss": 0.0 if "balance_loss" in unused else 0.01,
            "z_loss": 0.0 if "z_loss" in unused else 0.001,
            "load_loss": 0.1 if outline.router == "hierarchical" else 0.0,
            "init_scale": 0.3 if given.get("init_std") is None else None,
        }
        return given | {name: value for name, value in defaults.items() if given.get(name) is None}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        experts, top_k = self.num_experts, self.top_k
        if top_k > experts:
            raise ValueError(f"top_k={top_k} exceeds num_experts={experts}; choose top_k <= {experts} or add experts.")
        for name in ("num_groups", "num_devices"):
            if experts % getattr(self, name):
                raise ValueError(f"{name}={getattr(self, name)} does not divide num_experts={experts}; use a divisor.")
        if self.top_groups > self.num_groups:
            raise ValueError(f"top_groups={self.top_groups} exceeds num_groups={self.num_groups}; keep fewer groups.")
        if top_k > (within := self.top_groups * experts // self.num_groups):
            raise ValueError(
                f"top_k={top_k} exceeds the {within} experts in top_groups={self.top_groups} of "
                f"num_groups={self.num_groups}; lower top_k or keep more groups."
            )
        if self.router == "hierarchical" and top_k % self.top_groups:
            raise ValueError(
                f"top_k={top_k} is not a multiple of top_groups={self.top_groups}; "
                "each chosen group supplies as many experts, so change one of them."
            )
        return self

    @model_validator(mode="after")
    def _check_that_settings_apply(self) -> Self:
        for name in _UNUSED[self.router]:
            if (value := getattr(self, name)) != (neutral := type(self).model_fields[name].default):
                raise ValueError(f"{name}={value!r} does not apply to router={self.router!r}; set it to {neutral!r}.")
        if self.drop_order == "priority" and self.router in ("hash", "hierarchical", "expert-choice"):
            raise ValueError(f"drop_order='priority' does not apply to router={self.router!r}; use 'position'.")
        if self.bias_rate and not self.selection_bias:
            raise ValueError(f"bias_rate={self.bias_rate} has no bias to move; set selection_bias=True or bias_rate=0.")
        if self.shared_gate and not self.shared_experts:
            raise ValueError("shared_gate=True has no shared expert to gate; set shared_experts=1 or more.")
        if self.init_std and self.init_scale:
            raise ValueError(f"init_std={self.init_std} and init_scale={self.init_scale} compete; set one to None.")
        return self
