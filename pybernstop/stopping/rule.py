"""The public stopping rule: its table, what it was designed for, and its exact performance."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from pybernstop._checks import (
    Floats,
    Integers,
    as_counts,
    as_number,
    as_probabilities,
    as_whole,
    check_choice,
)
from pybernstop.stopping import export, rule_file
from pybernstop.stopping.beta import Beta, check_prior
from pybernstop.stopping.induction import StoppingProblem
from pybernstop.stopping.performance import Expectation, OverPrior, OverScene, find_plausible_nodes
from pybernstop.stopping.posterior import NodePosterior
from pybernstop.stopping.table import MAX_ENTRIES, MAX_TRIALS, StoppingNodes, Table

METHODS = ("optimal", "threshold", "fixed", "until_detections", "custom")
LOSSES = ("squared", "log")
MAX_DETECTION_COST = 1e12

Over: TypeAlias = "Beta | ArrayLike | None"


@dataclass(frozen=True, repr=False)
class Rule:
    """When to stop probing a pixel, given its k detections in m trials so far.

    Rules come from `design`, `fixed`, `until_detections`, `from_threshold`, `from_table` and
    `load`. They are immutable, and can be compared, hashed and pickled.

    Every measure of performance is exact. Its argument `over` is the true signal: a `Beta`, which
    gives one number, or signal probabilities, which give one number for each. By default it is the
    prior of the design.

    Attributes
    ----------
    table
        The change points `counts`, `trials` and `probability`, with `check_every` and `latency`.
    method, prior, budget, loss, background, detection_cost
        What the rule was designed for.

    Examples
    --------
    >>> rule = Rule.from_threshold(Beta(1, 1), 0.005)
    >>> rule.continue_probability([0, 1, 2], 4)
    array([0., 0., 1.])
    >>> round(rule.expected_trials(), 6), rule.expected_trials([0.0, 0.5])
    (3.7, array([3.   , 4.125]))
    """

    table: Table
    method: str = "custom"
    prior: Beta | None = None
    budget: float | None = None
    loss: str = "squared"
    background: float = 0.0
    detection_cost: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.table, Table):
            raise TypeError("make a Rule with design(), or with a constructor such as Rule.fixed()")
        check_choice("method", self.method, METHODS)
        check_choice("loss", self.loss, LOSSES)
        if self.prior is not None:
            check_prior(self.prior)
        if self.budget is not None:
            as_number("budget", self.budget, positive=True)
        as_number("background", self.background, below=1)
        as_number("detection_cost", self.detection_cost, below=MAX_DETECTION_COST)

    def __repr__(self) -> str:
        facts = {
            "prior": self.prior,
            "budget": self.budget,
            "loss": self.loss if self.loss != "squared" else None,
            "background": self.background,
            "detection_cost": self.detection_cost,
            "check_every": self.check_every if self.check_every > 1 else None,
            "latency": self.latency,
            "max_trials": self.max_trials,
        }
        listed = "".join(f", {name}={value!r}" for name, value in facts.items() if value)
        return f"<Rule {self.method}{listed}>"

    @classmethod
    def fixed(cls, trials: float) -> Rule:
        """The same dwell for every pixel. A fraction is the probability of one more trial.

        Returns
        -------
        Rule
            A rule that ignores the counts, and has no prior.

        Examples
        --------
        >>> Rule.fixed(2.5).dwell_distribution(0.1)
        (array([2, 3]), array([0.5, 0.5]))
        """
        trials = as_number("trials", trials, positive=True, below=MAX_TRIALS)
        return cls(Table.fixed(trials), "fixed", budget=trials)

    @classmethod
    def until_detections(cls, detections: int, *, max_trials: int | None = None) -> Rule:
        """Stop at the given number of detections (1 is first-photon imaging) or at `max_trials`.

        Returns
        -------
        Rule
            The negative binomial rule, cut off at `max_trials`. It has no prior.

        Examples
        --------
        >>> Rule.until_detections(1, max_trials=3).continue_probability([0, 1], 2)
        array([1., 0.])
        """
        detections = as_whole("detections", detections, least=1, most=MAX_ENTRIES // 4)
        if max_trials is None:
            raise ValueError("without max_trials the rule is endless: a dead pixel never stops")
        max_trials = as_whole("max_trials", max_trials, least=1, most=MAX_TRIALS)
        counts, closing = np.divmod(np.arange(2 * detections + 1, dtype=np.int64), 2)
        going = (closing == 0) & (counts < detections)
        return cls(
            Table.from_change_points(counts, closing * max_trials, going * 1.0), "until_detections"
        )

    @classmethod
    def from_threshold(cls, prior: Beta, threshold: float) -> Rule:
        """Go on while one more trial lowers the Bayes risk by at least `threshold`.

        With a = α + k and b = β + m − k, it does so by ab / ((a + b)² (a + b + 1)²): equations (5)
        and (6) of Medin, Murray-Bruce and Goyal (2018); see `design`.

        Returns
        -------
        Rule
            The threshold rule, with this prior.

        Examples
        --------
        >>> Rule.from_threshold(Beta(1, 1), 0.005).continue_probability([0, 2], 4)
        array([0., 1.])
        """
        check_prior(prior)
        # A pixel goes on if its gain equals the threshold, however the gain is rounded.
        price = as_number("threshold", threshold, positive=True) * (1 - 1e-13)
        return cls(StoppingProblem(prior, look_ahead=False).solve(price), "threshold", prior)

    @classmethod
    def from_table(
        cls,
        counts: ArrayLike,
        trials: ArrayLike,
        probability: ArrayLike,
        *,
        check_every: int = 1,
        latency: int = 0,
    ) -> Rule:
        """Any rule, from change points: from `trials` on, row `counts` goes on with `probability`.

        Rows come in order, each starting at trial 0 and ending with probability 0. The last row
        also applies to every larger count.

        Returns
        -------
        Rule
            The rule of this table. It has no prior.

        Examples
        --------
        >>> Rule.from_table([0, 0, 1], [0, 3, 0], [1, 0, 0]).continue_probability(0, [2, 3])
        array([1., 0.])
        """
        return cls(Table.from_user_input(counts, trials, probability, check_every, latency))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Rule:
        """Read a rule that `save` wrote. Anything else raises a ``ValueError`` that says why.

        Returns
        -------
        Rule
            A rule equal to the one that was saved.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     Rule.fixed(10).save(f"{folder}/rule.json")
        ...     Rule.load(f"{folder}/rule.json") == Rule.fixed(10)
        True
        """
        try:
            return cls(**rule_file.read(path))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid rule file: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rule as versioned JSON, whole or not at all.

        Examples
        --------
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     Rule.fixed(10).save(f"{folder}/rule.json")
        ...     os.listdir(folder)
        ['rule.json']
        """
        rule_file.write(path, vars(self))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the rule for an instrument: an integer table (.csv) or a C header (.h).

        Examples
        --------
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> with TemporaryDirectory() as folder:
        ...     Rule.fixed(10).export(f"{folder}/rule.csv")
        ...     print(Path(folder, "rule.csv").read_text(), end="")
        counts,from_trial,level,check_every,latency
        0,0,2147483648,1,0
        0,10,0,1,0
        """
        export.write(path, self.table, repr(self))

    @property
    def check_every(self) -> int:
        """Decisions fall on multiples of this many trials."""
        return self.table.check_every

    @property
    def latency(self) -> int:
        """The trials that follow a decision to stop."""
        return self.table.latency

    @property
    def max_trials(self) -> int:
        """No pixel takes more trials than this."""
        return self.table.last_decision + self.latency

    def continue_probability(self, k: ArrayLike, m: ArrayLike) -> Expectation:
        """q(k, m), the probability of going on after k detections in m trials. Broadcasts.

        It is 1 between decisions, and 0 where k > m.

        Returns
        -------
        float or ndarray
            The probability at each node (k, m).

        Examples
        --------
        >>> Rule.fixed(2.5).continue_probability(0, [1, 2, 3])
        array([1. , 0.5, 0. ])
        """
        counts, trials = as_counts("k", k), as_counts("m", m)
        between = (trials % self.check_every != 0) & (trials < self.table.last_decision)
        q = np.where(between, 1.0, self.table.lookup(counts, trials)) * (counts <= trials)
        return q if q.ndim else float(q)

    def stopping_nodes(self) -> StoppingNodes:
        """The `counts` and `trials` where a pixel can end, and the `fraction` of paths that do.

        Returns
        -------
        StoppingNodes
            Three arrays, sorted by trials and then by counts. The probability of ending at a node
            is its `fraction` times the binomial probability of its counts in its trials.

        Examples
        --------
        >>> nodes = Rule.until_detections(1, max_trials=3).stopping_nodes()
        >>> nodes.counts, nodes.trials
        (array([1, 1, 0, 1]), array([1, 2, 3, 3]))
        """
        return self.table.stopping_nodes()

    def stopping_probabilities(self, over: Over = None) -> Floats:
        """The probability of each of the `stopping_nodes`, for a pixel picked at random.

        Returns
        -------
        ndarray
            One probability for each node. They sum to 1.

        Examples
        --------
        >>> Rule.until_detections(1, max_trials=3).stopping_probabilities(0.5)
        array([0.5  , 0.25 , 0.125, 0.125])
        """
        return self._choose_truth(over).probabilities(self.stopping_nodes())

    def dwell_distribution(self, over: Over = None) -> tuple[Integers, Floats]:
        """The possible trials, and the probability of each for a pixel picked at random.

        Returns
        -------
        trials, probability : ndarray
            The numbers of trials in rising order, and probabilities that sum to 1.

        Examples
        --------
        >>> Rule.until_detections(1, max_trials=3).dwell_distribution(0.5)
        (array([1, 2, 3]), array([0.5 , 0.25, 0.25]))
        """
        truth, nodes = self._find_truth_and_nodes(over)
        trials, indices = np.unique(nodes.trials, return_inverse=True)
        return trials, np.bincount(indices, truth.probabilities(nodes)).astype(float)

    def dwell_quantile(self, level: ArrayLike, over: Over = None) -> Integers:
        """The fewest trials within which the share `level` of the pixels have stopped.

        Returns
        -------
        ndarray
            A number of trials for each `level`.

        Examples
        --------
        >>> Rule.until_detections(1, max_trials=3).dwell_quantile([0.4, 0.9], 0.5)
        array([1, 3])
        """
        trials, probability = self.dwell_distribution(over)
        trials, probability = trials[probability > 0], probability[probability > 0]
        later = np.cumsum(probability[::-1])[::-1] - probability  # summed from the small end
        allowed = (1 - as_probabilities("level", level)) * (1 + 1e-12)
        return trials[np.searchsorted(-later, -allowed)]

    def expected_trials(self, over: Over = None) -> Expectation:
        """The mean number of trials.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> Rule.until_detections(1, max_trials=3).expected_trials([0, 0.5])
        array([3.  , 1.75])
        """
        return self._average_cost(over, 1.0, 0.0)

    def expected_counts(self, over: Over = None) -> Expectation:
        """The mean number of detections.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> Rule.fixed(10).expected_counts([0.1, 0.5])
        array([1., 5.])
        """
        return self._average_cost(over, 0.0, 1.0)

    def expected_cost(self, over: Over = None) -> Expectation:
        """The mean of trials + `detection_cost` · counts, which is what a budget limits.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> from pybernstop import design
        >>> round(design(Beta(2, 8), 20, detection_cost=5).expected_cost(), 6)
        20.0
        """
        return self._average_cost(over, 1.0, self.detection_cost)

    def mse(
        self, over: Over = None, *, estimator: str = "posterior", prior: Beta | None = None
    ) -> Expectation:
        """The mean squared error of a pixel-by-pixel estimate of the signal.

        Parameters
        ----------
        estimator
            ``"posterior"``, the posterior mean, or ``"ml"``: k/m, corrected for the background
            and kept within [0, 1], and 0 for a pixel with no trials.
        prior
            That of the posterior mean. By default the rule's own or, if it has none, `over`.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> Rule.fixed(10).mse([0.1, 0.5], estimator="ml")
        array([0.009, 0.025])
        """
        truth, nodes = self._find_truth_and_nodes(over)
        return truth.squared_error(nodes, self._compute_estimates(nodes, over, estimator, prior))

    def bias(
        self, over: Over = None, *, estimator: str = "posterior", prior: Beta | None = None
    ) -> Expectation:
        """The mean of estimate − signal. The options are those of `mse`.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> Rule.fixed(8).bias([0, 1], prior=Beta(1, 1))
        array([ 0.1, -0.1])
        """
        truth, nodes = self._find_truth_and_nodes(over)
        return truth.bias(nodes, self._compute_estimates(nodes, over, estimator, prior))

    def log_mse(self, over: Over = None, *, prior: Beta | None = None) -> Expectation:
        """The mean squared error of E[log p] as an estimate of log p: the risk of the log loss.

        Returns
        -------
        float or ndarray
            One number for a `Beta`, or one for each probability in `over`.

        Examples
        --------
        >>> round(Rule.fixed(1).log_mse(Beta(1, 1)), 6)
        0.75
        """
        truth, nodes = self._find_truth_and_nodes(over)
        return truth.log_error(nodes, self._make_posterior(nodes, over, prior).mean_log)

    def _choose_truth(self, over: Over) -> OverPrior | OverScene:
        truth = self.prior if over is None else over
        if truth is None:
            raise ValueError("this rule has no prior: give `over`, a Beta or true probabilities")
        if isinstance(truth, Beta):
            return OverPrior(truth, self.background)
        return OverScene("over", truth, self.background)

    def _find_truth_and_nodes(self, over: Over) -> tuple[OverPrior | OverScene, StoppingNodes]:
        truth = self._choose_truth(over)
        return truth, find_plausible_nodes(self.table, truth)

    def _average_cost(self, over: Over, per_trial: float, per_count: float) -> Expectation:
        truth, nodes = self._find_truth_and_nodes(over)
        return truth.mean(nodes, per_trial * nodes.trials + per_count * nodes.counts)

    def _make_posterior(
        self, nodes: StoppingNodes, over: Over, prior: Beta | None
    ) -> NodePosterior:
        assumed = prior or self.prior or (over if isinstance(over, Beta) else None)
        if assumed is None:
            raise ValueError(
                'this rule has no prior to estimate with: give prior=, or estimator="ml"'
            )
        check_prior(assumed)
        return NodePosterior(assumed, nodes.counts, nodes.trials, self.background)

    def _compute_estimates(
        self, nodes: StoppingNodes, over: Over, estimator: str, prior: Beta | None
    ) -> Floats:
        check_choice("estimator", estimator, ("posterior", "ml"))
        if estimator == "posterior":
            return self._make_posterior(nodes, over, prior).mean
        rate = nodes.counts / np.maximum(nodes.trials, 1)
        return np.maximum(rate - self.background, 0) / (1 - self.background)
