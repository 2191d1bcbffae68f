"""The search schedule: a baseline with default settings, many short trials, then scaled-up copies of the best trial."""

import logging
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wikikg_scale.config.defaults import compute_learning_rate_factor, resolve_defaults
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, config_to_settings, merge_settings
from wikikg_scale.tuning.history import BASELINE_PHASE, SCALED_PHASE, SHORT_PHASE, SearchHistory, Trial
from wikikg_scale.tuning.space import build_search_space, suggest_hyperparameters
from wikikg_scale.tuning.trials import TrialRunner

log = logging.getLogger("wikikg_scale")

SHORT_PHASE_FRACTION = 0.45
"""The fraction of the budget for short trials. If the baseline is skipped, they get the whole budget."""
MAX_BASELINE_FRACTION = 0.2
"""The baseline is skipped if it would take more than this fraction of the budget."""
SHORT_TRIAL_COUNT = 40
"""Short trials are sized so that this many fit. Much shorter ones would favour settings that only converge fast."""
MIN_SHORT_TRIAL_EPOCHS = 2
SHORT_TRIAL_NEGATIVES = 64
SCALED_SETTINGS = ("model.width", "sampling.negatives", "train.steps")
MAX_SCALE_FACTOR = 4
"""The limit on each of SCALED_SETTINGS, relative to the baseline."""
VALIDATIONS_PER_TRIAL = 2
MIN_TRIALS_FOR_PRUNING = 8
"""A short trial is pruned halfway if its MRR is below the median of at least this many earlier trials."""
TIMING_STEPS = 30


class SearchOutcome(NamedTuple):
    best_trial: Trial
    baseline_trial: Trial
    recipe_settings: Settings  # overrides of the user's settings


@dataclass
class Search:
    """A resumable search. `history.elapsed_seconds` counts towards the budget, so resuming uses only the remainder."""

    runner: TrialRunner
    explicit_settings: Settings
    history: SearchHistory
    directory: Path
    budget_seconds: float

    def __post_init__(self) -> None:
        self._last_clock_time = time.monotonic()
        self._baseline = self._resolve_config({})

    def run(self) -> None:
        history = self.history
        baseline_steps = self._baseline.train.steps
        if (
            not history.get_trials(BASELINE_PHASE)
            and self._estimate_steps_within(MAX_BASELINE_FRACTION * self.budget_seconds, {}) >= baseline_steps
        ):
            self._run_trial(BASELINE_PHASE, {}, {"train.steps": baseline_steps})
        can_scale_up = bool(history.get_trials(BASELINE_PHASE))
        self._run_short_trials(self.budget_seconds * (SHORT_PHASE_FRACTION if can_scale_up else 1))
        while can_scale_up and (settings := self._choose_scaled_settings()):
            self._run_trial(SCALED_PHASE, {}, settings)

    def get_outcome(self) -> SearchOutcome:
        """Return the best trial and its settings. If the baseline was skipped, scale them to the baseline's size."""
        best = max(self.history.trials, key=lambda trial: trial.mrr)
        if baseline_trials := self.history.get_trials(BASELINE_PHASE):
            return SearchOutcome(best, baseline_trials[0], best.settings)
        sizes = {"train.steps": self._baseline.train.steps, "sampling.negatives": self._baseline.sampling.negatives}
        return SearchOutcome(best, self.history.trials[0], self._resize_settings(best.settings, sizes))

    def _run_short_trials(self, phase_seconds: float) -> None:
        history = self.history
        negatives = self.explicit_settings.get(
            "sampling.negatives", min(self._baseline.sampling.negatives, SHORT_TRIAL_NEGATIVES)
        )
        overrides: Settings = {"sampling.negatives": negatives}
        history.short_trial_steps = history.short_trial_steps or self._choose_short_steps(phase_seconds, overrides)
        overrides["train.steps"] = history.short_trial_steps
        defaults = self._resolve_config(overrides)
        space = build_search_space(defaults, self.explicit_settings)
        while not (trials := history.get_trials(SHORT_PHASE)) or self._has_time_for_trial(trials, phase_seconds):
            hyperparameters = suggest_hyperparameters(space, trials, defaults)
            self._run_trial(SHORT_PHASE, hyperparameters, overrides | hyperparameters)

    def _has_time_for_trial(self, short_trials: list[Trial], phase_seconds: float) -> bool:
        self._update_elapsed_time()
        other_phases_seconds = sum(trial.seconds for trial in self.history.get_trials(BASELINE_PHASE, SCALED_PHASE))
        deadline = min(other_phases_seconds + phase_seconds, self.budget_seconds)
        return self.history.elapsed_seconds + statistics.median(trial.seconds for trial in short_trials) <= deadline

    def _choose_short_steps(self, phase_seconds: float, overrides: Settings) -> int:
        steps = self._estimate_steps_within(phase_seconds / SHORT_TRIAL_COUNT, overrides)
        min_steps = self._resolve_config(overrides | {"train.epochs": MIN_SHORT_TRIAL_EPOCHS}).train.steps
        max_steps = max(steps * SHORT_TRIAL_COUNT // 4, TIMING_STEPS)  # so that about four trials fit in any budget
        return min(max(steps, min_steps), max_steps, self._baseline.train.steps)

    def _estimate_steps_within(self, seconds: float, settings: Settings) -> int:
        config = self._resolve_config(settings | {"train.steps": TIMING_STEPS, "train.validations": 1})
        return int(seconds / self.runner.measure_seconds_per_step(config))

    def _choose_scaled_settings(self) -> Settings | None:
        """Double one size of the best tuned trial. Return None if no untried result fits the budget and the memory."""
        best = max(self.history.get_trials(SHORT_PHASE, SCALED_PHASE), key=lambda trial: trial.mrr)
        self._update_elapsed_time()
        if self.history.elapsed_seconds + 2 * best.seconds > self.budget_seconds:
            return None
        best_sizes, baseline_sizes = (
            config_to_settings(self._resolve_config(best.settings)),
            config_to_settings(self._baseline),
        )
        fixed_keys = self.explicit_settings.keys() | (
            {"train.steps"} if "train.epochs" in self.explicit_settings else set()
        )
        for key in SCALED_SETTINGS:
            size = min(2 * best_sizes[key], baseline_sizes[key] * (1 if key in fixed_keys else MAX_SCALE_FACTOR))
            settings = self._resize_settings(best.settings, {key: size})
            is_new = size > best_sizes[key] and all(settings != trial.settings for trial in self.history.trials)
            if is_new and self.runner.has_memory_for(self._resolve_config(settings)):
                return settings
        return None

    def _resize_settings(self, settings: Settings, sizes: Settings) -> Settings:
        """Apply `sizes`, and rescale a searched learning rate as the default one of a distance score would scale."""
        old_config, new_config = self._resolve_config(settings), self._resolve_config(settings | sizes)
        if "optimiser.rate" not in settings or old_config.loss.kind == "softmax":
            return settings | sizes
        old_factor, new_factor = (
            compute_learning_rate_factor(config.model.width, config.train.steps) for config in (old_config, new_config)
        )
        return settings | sizes | {"optimiser.rate": settings["optimiser.rate"] * new_factor / old_factor}

    def _run_trial(self, phase: str, hyperparameters: Settings, settings: Settings) -> None:
        config = self._resolve_config(settings)
        start_time = time.monotonic()
        mrrs = self.runner.train(config, self._should_prune) if phase == SHORT_PHASE else self.runner.train(config)
        stopped_early = len(mrrs) < VALIDATIONS_PER_TRIAL
        trial = Trial(phase, hyperparameters, settings, mrrs, stopped_early, time.monotonic() - start_time)
        self.history.trials.append(trial)
        self._update_elapsed_time()
        self.history.save(self.directory)
        log.info(
            "%s of %s s: %s trial, %s steps at model.width=%s, validation MRR %.4f%s",
            *(f"{self.history.elapsed_seconds:,.0f}", f"{self.budget_seconds:,.0f}", phase, f"{trial.steps:,}"),
            *(config.model.width, trial.mrr, " (stopped early)" * stopped_early),
        )

    def _should_prune(self, mrrs: list[float]) -> bool:
        earlier_mrrs = [
            trial.validation_mrrs[len(mrrs) - 1]
            for trial in self.history.get_trials(SHORT_PHASE)
            if len(trial.validation_mrrs) >= len(mrrs)
        ]
        return len(earlier_mrrs) >= MIN_TRIALS_FOR_PRUNING and mrrs[-1] < statistics.median(earlier_mrrs)

    def _update_elapsed_time(self) -> None:
        now = time.monotonic()
        self.history.elapsed_seconds += now - self._last_clock_time
        self._last_clock_time = now

    def _resolve_config(self, settings: Settings) -> ResolvedConfig:
        trial_settings = {"train.validations": VALIDATIONS_PER_TRIAL, "train.patience": 0, "evidence.hold_back": 0}
        return resolve_defaults(merge_settings(self.explicit_settings, trial_settings, settings), self.runner.graph)
