"""Exact expectations over a rule's stopping nodes, for a signal drawn from a prior or a scene."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import Floats, as_probabilities, mask_of
from pybernstop._kernels import posterior as kernel
from pybernstop.stopping.beta import Beta
from pybernstop.stopping.collocation import Collocation
from pybernstop.stopping.posterior import NodePosterior, bound_counts, detection_chance
from pybernstop.stopping.table import MAX_DEPTH, StoppingNodes, Table

Expectation: TypeAlias = "float | Floats"

_NEGLIGIBLE = 1e-24  # a probability too small to change any expectation


class OverPrior:
    """A signal drawn from a Beta. Each expectation is one number."""

    def __init__(self, prior: Beta, background: float) -> None:
        self.prior, self.background = prior, background
        self.mean_signal, self.brightest = prior.mean, prior.ceiling(_NEGLIGIBLE)

    def probabilities(self, nodes: StoppingNodes) -> Floats:
        """The probability of ending at each node."""
        weights = nodes.fraction * np.exp(self._posterior(nodes).log_evidence)
        return weights / float(weights.sum())

    def mean(self, nodes: StoppingNodes, values: Floats) -> float:
        """The expectation of a quantity that has these `values` at the nodes."""
        return float((self.probabilities(nodes) * values).sum())

    def bias(self, nodes: StoppingNodes, estimates: Floats) -> float:
        return self.mean(nodes, estimates) - self.prior.mean

    def squared_error(self, nodes: StoppingNodes, estimates: Floats) -> float:
        posterior = self._posterior(nodes)
        return self.mean(nodes, posterior.variance + (estimates - posterior.mean) ** 2)

    def log_error(self, nodes: StoppingNodes, log_estimates: Floats) -> float:
        """E[(estimate − log p)²], by the law of total variance."""
        from scipy.special import digamma, polygamma

        alpha, total = self.prior.alpha, self.prior.alpha + self.prior.beta
        best = self._posterior(nodes).mean_log
        explained = (best - (digamma(alpha) - digamma(total))) ** 2
        variance = float(polygamma(1, alpha) - polygamma(1, total))
        return max(variance + self.mean(nodes, (log_estimates - best) ** 2 - explained), 0.0)

    def _posterior(self, nodes: StoppingNodes) -> NodePosterior:
        return NodePosterior(self.prior, nodes.counts, nodes.trials, self.background)


class OverScene:
    """Known signal probabilities. Each expectation has the scene's shape, and NaN where masked."""

    def __init__(self, name: str, scene: ArrayLike, background: float) -> None:
        signal = as_probabilities(name, scene)
        self._seen = ~np.broadcast_to(mask_of(scene), signal.shape)
        if not self._seen.any():
            raise ValueError(f"{name} is masked everywhere")
        self.levels, self._indices = np.unique(signal[self._seen], return_inverse=True)
        self._shares = np.bincount(self._indices) / self._indices.size
        self._mixtures: dict[int, tuple[Floats, Floats]] = {}
        self.background = background
        self.mean_signal = float((self._shares * self.levels).sum())
        self.brightest = float(self.levels[-1])

    def probabilities(self, nodes: StoppingNodes) -> Floats:
        """The probability of ending at each node, for a pixel picked at random."""
        depth = _round_up_depth(nodes)
        if depth not in self._mixtures:  # `design` evaluates many rules of about one depth
            points = Collocation(self.levels, self.background, depth)
            self._mixtures[depth] = points.signal, points.compute_weights(self._shares)
        signal, weights = self._mixtures[depth]
        mixed = np.maximum(
            self._sum_over_nodes(nodes, nodes.fraction, signal, weights, signal)[0], 0
        )
        return mixed / float(mixed.sum())

    def mean(self, nodes: StoppingNodes, values: Floats) -> Expectation:
        return self._as_image(self._compute_moments(nodes, values, np.zeros_like)[0])

    def bias(self, nodes: StoppingNodes, estimates: Floats) -> Expectation:
        return self._as_image(self._compute_moments(nodes, estimates, np.asarray)[0])

    def squared_error(self, nodes: StoppingNodes, estimates: Floats) -> Expectation:
        return self._as_image(np.maximum(self._compute_moments(nodes, estimates, np.asarray)[1], 0))

    def log_error(self, nodes: StoppingNodes, log_estimates: Floats) -> Expectation:
        # log p is not smooth at 0, so it is subtracted only after the interpolation.
        first, second = self._compute_moments(nodes, log_estimates, np.zeros_like)
        with np.errstate(divide="ignore"):
            return self._as_image(second - first**2 + (first - np.log(self.levels)) ** 2)

    def _compute_moments(
        self, nodes: StoppingNodes, values: Floats, centre: Callable[[Floats], Floats]
    ) -> list[Floats]:
        """At each level, the mean of value − centre(level), and of its square."""
        points = Collocation(self.levels, self.background, _round_up_depth(nodes))
        signal = points.signal
        sums = self._sum_over_nodes(nodes, values, signal, np.zeros_like(signal), centre(signal))[1]
        return [points.interpolate(sums[:, power] / sums[:, 0]) for power in (1, 2)]

    def _sum_over_nodes(
        self, nodes: StoppingNodes, values: Floats, signal: Floats, weights: Floats, centres: Floats
    ) -> tuple[Floats, Floats]:
        """Sum the probability of ending at a node under a signal, over signals and over nodes.

        The first result is, for each node, the sum over the signals with their `weights`. The
        second is, for each signal, the moments 0, 1 and 2 of value − centre over the nodes.
        """
        mixed, sums = np.empty(values.size), np.zeros((signal.size, 3))
        chances = detection_chance(signal, self.background)
        kernel.sum_over_nodes(*nodes, values, chances, weights, centres, mixed, sums)
        return mixed, sums

    def _as_image(self, values: Floats) -> Expectation:
        image = np.full(self._seen.shape, np.nan)
        image[self._seen] = values[self._indices]
        return image if image.ndim else float(image)


def find_plausible_nodes(table: Table, over: OverPrior | OverScene) -> StoppingNodes:
    """The stopping nodes, without those whose counts are too many even for the brightest signal."""
    chance = detection_chance(over.brightest, over.background)
    top_row = bound_counts(min(table.last_decision, MAX_DEPTH), chance, _NEGLIGIBLE)
    return table.stopping_nodes(int(top_row))


def _round_up_depth(nodes: StoppingNodes) -> int:
    return 1 << int(nodes.trials[-1]).bit_length()
