"""The search space, and the sampling of hyperparameters from it."""

import warnings
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, config_to_settings
from wikikg_scale.tuning.history import Trial

SearchSpace = dict[str, BaseDistribution]

BOOLEAN = CategoricalDistribution([False, True])
RANDOM_TRIAL_COUNT = 3
"""After the binary choices and this many random trials, Optuna's Gaussian process sampler takes over."""


def build_search_space(defaults: ResolvedConfig, explicit_settings: Settings) -> SearchSpace:
    """Return distributions around `defaults` for this model's settings, except `explicit_settings`."""
    loss = defaults.loss
    space: SearchSpace = {
        "sampling.typed": CategoricalDistribution([0.0, 0.5]),
        "sampling.frequency_weights": BOOLEAN,
        "sampling.filter_known": BOOLEAN,
        "model.inverse": BOOLEAN,
        "optimiser.rate": _build_log_uniform(defaults.optimiser.rate, 3),
        "optimiser.dense_gain": _build_log_uniform(1, 2.5),
    }
    if loss.kind != "softmax":
        space["model.identity"] = CategoricalDistribution([0.0, 1.0])
        space["loss.margin"] = _build_log_uniform(loss.margin, 1.7)
        space["loss.temperature"] = _build_log_uniform(1, 2)
    regularisers = {"loss.penalty": loss.penalty, "loss.l2": loss.l2, "loss.n3": loss.n3}
    if not regularisers.keys() & explicit_settings.keys():
        space |= {key: _build_log_uniform(weight, 8) for key, weight in regularisers.items() if weight}
    return {key: distribution for key, distribution in space.items() if key not in explicit_settings}


def _build_log_uniform(centre: float, factor: float) -> FloatDistribution:
    return FloatDistribution(centre / factor, centre * factor, log=True)


def suggest_hyperparameters(space: SearchSpace, trials: Sequence[Trial], defaults: ResolvedConfig) -> Settings:
    """Return the next values to try. They depend only on the seed and on `trials`, so a search can resume.

    Each binary choice is flipped once, and kept if MRR improves. Optuna then searches only the continuous settings:
    in a joint search, most trials would be wasted on one bad binary choice.
    """
    if not trials:
        return {key: value for key, value in config_to_settings(defaults).items() if key in space}
    binary_choices = {
        key: distribution.choices
        for key, distribution in space.items()
        if isinstance(distribution, CategoricalDistribution)
    }
    best = max(trials, key=lambda trial: trial.mrr).hyperparameters
    if len(trials) <= len(binary_choices):
        key = list(binary_choices)[len(trials) - 1]
        return best | {key: next(choice for choice in binary_choices[key] if choice != best[key])}
    continuous_space = {key: distribution for key, distribution in space.items() if key not in binary_choices}
    comparable_trials = [
        trial for trial in trials if all(trial.hyperparameters[key] == best[key] for key in binary_choices)
    ]
    return best | _ask_optuna(continuous_space, comparable_trials, seed=(defaults.seed + len(trials)) % 2**32)


def _ask_optuna(space: SearchSpace, trials: Sequence[Trial], seed: int) -> Settings:
    completed_mrrs = [trial.mrr for trial in trials if not trial.stopped_early] or [0.0]
    min_mrr = float(np.quantile(completed_mrrs, 0.1))  # the low MRR of stopped trials would dominate the fit
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=1 + RANDOM_TRIAL_COUNT)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for trial in trials:
                values = {key: trial.hyperparameters[key] for key in space}
                study.add_trial(optuna.create_trial(params=values, distributions=space, value=max(trial.mrr, min_mrr)))
            return study.ask(space).params
    finally:
        optuna.logging.set_verbosity(previous_verbosity)
