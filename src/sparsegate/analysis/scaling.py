"""Will more experts help? The scaling law of Clark et al. (arXiv:2202.01169), as published or fitted to your runs.

    log L = a log N + b log Ê + c log N log Ê + d

Logarithms are base 10. L is the loss, N the parameters of the dense model, and Ê the number of experts, bent so that
it runs from `e_start` for a dense model to `e_max` for infinitely many.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsegate.analysis.scaling_runs import Run, plain_name, read_runs, select

Array = NDArray[np.float64]

_SIZE_SPAN = 1.5  # runs whose sizes differ by less than this factor are of one size
_SAME_SIZE = 1.1
_SPARE_RUNS = 2  # beyond the coefficients, so that a fit can be seen to fail
_COUNTS_FOR_SATURATION = 6
_SIGNIFICANT = 3.0  # standard errors
_LEAST_SLOPE = 0.008  # of the dense loss against size: a tenth of the paper's, and too flat to invert
_POOR_FIT = 0.01
_START_RANGE, _MAX_RANGE = (1.0, 16.0), (32.0, 16384.0)


@dataclass(frozen=True)
class Prediction:
    """What the law says of one model.

    Attributes:
        loss: in the unit of the runs; nats a token for the published laws.
        effective_parameters: of the dense model with the same loss. None for a law fitted at one size.
        extrapolated: whether the size or the number of experts lies outside those of the runs.
    """

    parameters: float
    experts: float
    loss: float
    effective_parameters: float | None
    extrapolated: bool


@dataclass(frozen=True)
class ScalingLaw:
    """The law for one router. Get one from `scaling_law`.

    Attributes:
        a, c: None if all runs were of one size. The law then holds at that size alone.
        cutoff: the dense size at which experts stop helping. None if the runs show no such size.
        parameter_range, expert_range: of the runs behind it.
        runs: how many it was fitted to. None for a published law.
        rmse: of log L on those runs.
        held_out_rmse: the same, with each run left out of the fit of a, b, c and d in turn.
        notes: what to know before trusting it.
    """

    router: str
    a: float | None
    b: float
    c: float | None
    d: float
    e_start: float
    e_max: float
    cutoff: float | None
    parameter_range: tuple[float, float]
    expert_range: tuple[float, float]
    runs: int | None = None
    rmse: float | None = None
    held_out_rmse: float | None = None
    notes: tuple[str, ...] = ()

    def predict(self, parameters: float, experts: float) -> Prediction:
        """For a dense model of so many `parameters` that is given `experts` for each one that a token uses."""
        if not 1e3 <= parameters <= 1e15:
            raise ValueError(f"parameters={parameters:g} is not the size of a model; give 1e3 to 1e15, such as 1.3e9.")
        if not 1 <= experts <= 1e9:
            raise ValueError(f"experts={experts:g} is not a number of experts; give 1, for a dense model, to 1e9.")
        (low, high), (fewest, most) = self.parameter_range, self.expert_range
        if self.a is None and not low / _SAME_SIZE <= parameters <= high * _SAME_SIZE:
            raise ValueError(
                f"The runs are all of about {low:,.0f} parameters, so they say nothing of {parameters:,.0f}; "
                "add runs of another size, or use a published law."
            )
        size, routed = math.log10(parameters), math.log10(saturated(experts, self.e_start, self.e_max))
        a, c, dense = self.a or 0.0, self.c or 0.0, math.log10(self.e_start)
        log_loss = a * size + self.b * routed + c * size * routed + self.d
        effective = None if self.a is None else (log_loss - self.b * dense - self.d) / (a + c * dense)
        inside = (self.a is None or low <= parameters <= high) and fewest <= experts <= most
        return Prediction(parameters, experts, 10**log_loss, effective and 10 ** min(effective, 300), not inside)


_CLARK = (16_527_360, 1_308_819_456), (1, 512)
# The paper's Table 3. Its cut-offs come from the coefficients before they were rounded.
PUBLISHED = {
    "s-base": ScalingLaw("s-base", -0.082, -0.108, 0.009, 1.104, 1.847, 314.478, 937e9, *_CLARK),
    "rl-r": ScalingLaw("rl-r", -0.083, -0.126, 0.012, 1.111, 1.880, 469.982, 85e9, *_CLARK),
    "hash": ScalingLaw("hash", -0.087, -0.136, 0.012, 1.157, 4.175, 477.741, 83e9, *_CLARK),
}


def scaling_law(*runs: str | PathLike[str] | Run, router: str | None = None) -> ScalingLaw:
    """The published law or, given runs, the law that fits them. Runs that cannot settle it raise a ValueError.

    Args:
        runs: folders of `compare`, CSV files, or `Run`s. All must have trained on the same tokens.
        router: "s-base" (the default), "rl-r" or "hash"; or, where the runs have several routers, one of theirs.
    """
    if runs:
        every = [run for each in runs for run in ([each] if isinstance(each, Run) else read_runs(each))]
        return _fit(*select(every, router))
    by_name = {plain_name(name): law for name, law in PUBLISHED.items()} | {"sinkhorn": PUBLISHED["s-base"]}
    if (law := by_name.get(plain_name(router or "s-base"))) is None:
        raise ValueError(f"router={router!r} has no published law; choose {', '.join(PUBLISHED)}, or give runs to fit.")
    return law


def saturated(experts: Any, e_start: float, e_max: float) -> Any:
    """Ê, of a number or an array."""
    return 1 / (1 / (experts - 1 + 1 / (1 / e_start - 1 / e_max)) + 1 / e_max)


class _Points(NamedTuple):
    """The runs, as log N (None if they are of one size), E and log L."""

    sizes: Array | None
    experts: Array
    losses: Array

    def design(self, e_start: float, e_max: float) -> Array:
        """The columns of d and b, and then of a and c."""
        routed = np.log10(saturated(self.experts, e_start, e_max))
        by_size = [] if self.sizes is None else [self.sizes, self.sizes * routed]
        return np.stack([np.ones_like(routed), routed, *by_size], 1)

    def solve(self, e_start: float, e_max: float) -> tuple[Array, Array]:
        """The coefficients and the residuals. Given `e_start` and `e_max`, the law is linear."""
        design = self.design(e_start, e_max)
        coefficients = np.linalg.lstsq(design, self.losses)[0].astype(np.float64)
        return coefficients, self.losses - design @ coefficients

    def best_saturation(self) -> tuple[float, float]:
        """Search a grid that shrinks around its best point. The optimum is too flat for a gradient to serve better."""
        bounds = np.log([_START_RANGE, _MAX_RANGE])
        best, reach = bounds.mean(1), np.ptp(bounds, axis=1) / 2
        for _ in range(12):
            starts, maxima = np.exp(np.linspace(best - reach, best + reach, 9).clip(*bounds.T)).T
            pairs = [(start, most) for start in starts for most in maxima]
            best, reach = np.log(min(pairs, key=lambda pair: np.square(self.solve(*pair)[1]).sum())), reach / 2
        return math.exp(best[0]), math.exp(best[1])


def _fit(router: str, runs: Sequence[Run], notes: list[str]) -> ScalingLaw:
    parameters, experts, losses = np.array([(run.parameters, run.experts, run.loss) for run in runs], np.float64).T
    has_sizes = parameters.max() >= _SIZE_SPAN * parameters.min()
    points = _Points(np.log10(parameters) if has_sizes else None, experts, np.log10(losses))
    saturation, unknowns = (PUBLISHED["s-base"].e_start, PUBLISHED["s-base"].e_max), 4 if has_sizes else 2
    settings = _check_enough(points, router, unknowns)
    if len(set(experts)) >= _COUNTS_FOR_SATURATION and settings >= unknowns + 2 + _SPARE_RUNS:
        saturation, unknowns = points.best_saturation(), unknowns + 2
    else:
        notes.append("The runs are too few to show where more experts stop helping, so that bend is S-BASE's.")

    coefficients, residuals = points.solve(*saturation)
    inverse = np.linalg.pinv(design := points.design(*saturation))
    covariance = np.square(residuals).sum() / (len(runs) - unknowns) * inverse @ inverse.T

    def is_clearly_negative(*weights: float, by: float = 1e-9) -> bool:
        """Of a weighted sum of d, b, a and c."""
        mix = np.array(weights[: len(coefficients)])
        return bool(mix @ coefficients < -_SIGNIFICANT * math.sqrt(max(mix @ covariance @ mix, 0)) - by)

    d, b, *by_size = map(float, coefficients)
    a, c = by_size or (None, None)
    if has_sizes and not is_clearly_negative(0, 0, 1, math.log10(saturation[0]), by=_LEAST_SLOPE):
        raise ValueError(
            f"In the runs of {router}, the loss does not clearly fall as the dense model grows, so the law does not "
            "describe them; train all on the same tokens, for longer, and over a wider range of sizes."
        )
    cutoff = None
    if not is_clearly_negative(0, 1, 0, math.log10(parameters.min())):
        notes.append("In these runs, more experts do not lower the loss by more than the noise.")
    elif c and is_clearly_negative(0, 0, 0, -1) and -b / c < 15:
        cutoff = 10 ** (-b / c)
    if not has_sizes:
        notes.append("The runs are of one size. Effective parameters and a cut-off need runs of another too.")
    if (rmse := _rms(residuals)) > _POOR_FIT:
        notes.append(f"The fit is poor, off by {10**rmse - 1:.1%} of the loss. Did all runs train on the same tokens?")
    left = 1 - np.einsum("ij,ji->i", design, inverse)
    held_out = _rms(residuals / left) if left.min() > 1e-6 else None
    sizes, counts = (float(parameters.min()), float(parameters.max())), (float(experts.min()), float(experts.max()))
    return ScalingLaw(router, a, b, c, d, *saturation, cutoff, sizes, counts, len(runs), rmse, held_out, tuple(notes))


def _check_enough(points: _Points, router: str, unknowns: int) -> int:
    """Return how many different settings the runs have."""
    sizes = np.zeros_like(points.experts) if points.sizes is None else _size_classes(points.sizes)
    settings, needed = set(zip(sizes, points.experts, strict=True)), unknowns + _SPARE_RUNS
    counts = sorted(set(points.experts))
    if len(counts) < 3 or counts[-1] < 4 * counts[0]:
        raise ValueError(
            f"The runs of {router} have {', '.join(f'{count:g}' for count in counts[:8])} experts for each one that a "
            "token uses (a dense run has 1). A fit needs three or more such numbers, that span a factor of 4; add "
            "runs with other numbers of experts."
        )
    if len(settings) < needed:
        raise ValueError(
            f"The runs of {router} cover {len(settings)} pairs of a size and a number of experts, and a fit of "
            f"{unknowns} coefficients needs {needed}; add runs."
        )
    varied = [size for size in set(sizes) if len(set(points.experts[sizes == size])) > 1]
    if points.sizes is not None and (not varied or 10 ** np.ptp(varied) < _SIZE_SPAN):
        raise ValueError(
            f"The runs of {router} cannot tell the effect of size from that of experts; vary the number of experts "
            f"at each of two sizes that differ by {_SIZE_SPAN} times or more, or give the runs of one size alone."
        )
    return len(settings)


def _size_classes(sizes: Array) -> Array:
    """Give sizes that differ by little more than a router's weights the same value: the least of them."""
    classes, least = np.empty_like(sizes), -math.inf
    for index in sizes.argsort():
        classes[index] = least = sizes[index] if sizes[index] - least > math.log10(_SAME_SIZE) else least
    return classes


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).mean())
