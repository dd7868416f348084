"""Evaluating during training, and keeping each run's best policy beside its last."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.config.schema import Config
from jaxpg.config.setting import AUTO
from jaxpg.experiment.evaluator import EpisodeSet, Evaluator
from jaxpg.parallel.population import RunSpec
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.training.evaluation import EpisodeScores
from jaxpg.training.factories import count_envs
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import PolicyState
from jaxpg.types import Columns, Params, PyTree

# `--eval-every auto` gives evaluation this share of a long run's work.
EVALUATION_SHARE = 0.05
MAX_EVALUATION_COUNT = 100
# A short run is evaluated at least this often. A Python environment's steps cost far more than a compiled one's.
MIN_EVALUATION_COUNT, MIN_HOST_EVALUATION_COUNT = 10, 5
MIN_SELECTION_EPISODES = 10
# The cost of an evaluation step in a compiled environment, as a share of a training step with its gradient passes.
COMPILED_STEP_COST = 0.25


class BestPolicy(NamedTuple):
    """Each run's best policy so far. Every array's first axis is the runs."""

    params: Params
    normalizer: NormalizerState
    score: np.ndarray
    step_count: np.ndarray

    @property
    def policy(self) -> PolicyState:
        return PolicyState(self.params, self.normalizer)


class PolicySelector:
    """Scores a stage's policies, and stores the best ones and the evaluation schedule in the checkpoint.

    Whatever it decides follows from the runs' states and positions, so a resume decides the same.
    """

    def __init__(self, config: Config, evaluator: Evaluator, runs: RunSpec, checkpoint: Checkpoint, name: str) -> None:
        self._config, self._evaluator, self._runs = config, evaluator, runs
        self._checkpoint, self._name, self._best_key = checkpoint, name, f"{name}/best"
        self._next_position: int | None = None
        min_count = MIN_HOST_EVALUATION_COUNT if evaluator.env.on_host else MIN_EVALUATION_COUNT
        self._max_interval = math.ceil(config.budget / min_count)
        episode_count = max(config.eval_episodes // 10, MIN_SELECTION_EPISODES, evaluator.batch_size)
        self._selection_episode_count = min(episode_count, config.eval_episodes)

    @property
    def _record(self) -> dict[str, PyTree]:
        return self._checkpoint.record["stages"][self._name]

    def get_next_position(self) -> int:
        """Return where the next automatic evaluation is due. An explicit interval has its own rows of metrics."""
        if self._config.eval_every != AUTO:
            return self._config.budget
        return min(self._record.get("next_evaluation") or self._align(0, self._max_interval), self._config.budget)

    def commit_schedule(self) -> None:
        """Move on to the position that the last evaluation chose."""
        if self._next_position is not None:
            self._record["next_evaluation"], self._next_position = self._next_position, None

    def evaluate_periodically(self, policies: PolicyState, step_counts: np.ndarray, positions: np.ndarray) -> Columns:
        """Evaluate on the few episodes of `--eval-every auto`, and choose when to do so again."""
        scores = self._score(policies, EpisodeSet.SELECTION, self._selection_episode_count)
        returns = _average_returns(scores)
        self._keep_improved(policies, step_counts, returns)
        if self._evaluator.env.on_host:
            cost = scores.length.sum(1).mean()
        else:  # episodes run side by side until the longest ends, and a step takes time however few there are
            width = max(self._selection_episode_count, count_envs(self._config))
            cost = COMPILED_STEP_COST * width * scores.length.max()
        if self._config.unit == "episodes":
            cost *= positions.mean() / max(step_counts.mean(), 1)
        interval = np.clip(cost / EVALUATION_SHARE, self._config.budget / MAX_EVALUATION_COUNT, self._max_interval)
        self._next_position = self._align(self.get_next_position(), math.ceil(interval), int(positions.min()))
        return {"eval_return": returns}

    def evaluate_fully(self, policies: PolicyState, step_counts: np.ndarray, is_due: np.ndarray) -> Columns:
        """Evaluate on `eval_episodes` greedy and as many sampled episodes, for an explicit `--eval-every`."""
        columns = self._score_last(policies)
        self._keep_improved(policies, step_counts, columns["eval_return"], is_due)
        return {name: np.where(is_due, columns[name], np.nan) for name in ("eval_return", "sampled_return")}

    def evaluate_finally(self, policies: PolicyState, step_counts: np.ndarray) -> Columns:
        """Score the last policies, decide which are best, and score those on episodes that did not select them."""
        columns = self._score_last(policies)
        last_returns = columns["eval_return"]
        if not self._config.eval_every:
            return columns | {"best_eval_return": last_returns, "best_step": step_counts}
        if self._config.eval_every == AUTO:
            scores = _average_returns(self._score(policies, EpisodeSet.SELECTION, self._selection_episode_count))
            best = self._keep_improved(policies, step_counts, scores)
            needs_confirmation = best.step_count != step_counts
            if not needs_confirmation.any():
                return columns | {"best_eval_return": last_returns, "best_step": step_counts}
            # The maximum of many noisy scores is biased, so an earlier policy must also win on other episodes.
            earlier_returns = _average_returns(self._score(best.policy, EpisodeSet.GREEDY))
            is_last_better = (last_returns >= earlier_returns) | np.isnan(earlier_returns)
            best = select_runs(is_last_better, BestPolicy(*policies, scores, step_counts), best)
        else:
            best, needs_confirmation = self._keep_improved(policies, step_counts, last_returns), np.True_
        confirmation = self._score(best.policy, EpisodeSet.CONFIRMATION)
        self._checkpoint.store(self._best_key, best)  # last, so that an interrupted evaluation can be repeated
        return columns | {
            "best_eval_return": np.where(needs_confirmation, _average_returns(confirmation), last_returns),
            "best_step": best.step_count,
            "cut_episodes": columns["cut_episodes"] + needs_confirmation * confirmation.was_cut.sum(1),
        }

    def _align(self, position: int, interval: int, reached_position: int = 0) -> int:
        """Return a position about `interval` later, which has a row of metrics unless rows are farther apart."""
        next_position, log_every = max(position + interval, reached_position + 1), self._config.log_every
        if log_every > self._max_interval:
            return next_position
        return max(round(next_position / log_every), reached_position // log_every + 1) * log_every

    def _score(self, policies: PolicyState, episode_set: EpisodeSet, episode_count: int = 0) -> EpisodeScores:
        greedy = episode_set != EpisodeSet.SAMPLED
        episode_count = episode_count or self._config.eval_episodes
        return self._evaluator.score_policies(self._runs, policies, episode_set, episode_count, greedy)

    def _score_last(self, policies: PolicyState) -> Columns:
        greedy, sampled = self._score(policies, EpisodeSet.GREEDY), self._score(policies, EpisodeSet.SAMPLED)
        return {
            "eval_return": _average_returns(greedy),
            "sampled_return": _average_returns(sampled),
            "cut_episodes": np.asarray(greedy.was_cut.sum(1) + sampled.was_cut.sum(1)),
        }

    def _keep_improved(
        self, policies: PolicyState, step_counts: np.ndarray, scores: np.ndarray, is_eligible: np.ndarray | bool = True
    ) -> BestPolicy:
        """Among equal scores the later policy wins. A score that is not a number loses to any other."""
        scores = np.where(np.isnan(scores) | np.logical_not(is_eligible), -np.inf, scores)
        best = candidate = BestPolicy(policies.params, policies.normalizer, scores, step_counts)
        if self._checkpoint.contains(self._best_key):
            best = self._checkpoint.restore(self._best_key, candidate)
            improved = is_eligible & (scores >= np.where(np.isnan(best.score), -np.inf, best.score))
            best = select_runs(improved, candidate, best)
        self._checkpoint.store(self._best_key, best)
        return best


def select_runs[Tree](condition: np.ndarray, if_true: Tree, if_false: Tree) -> Tree:
    """`np.where` along the first axis of every leaf."""
    return jax.tree.map(lambda x, y: np.where(condition, x.T, y.T).T, if_true, if_false)


def _average_returns(scores: EpisodeScores) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(scores.episode_return).mean(1, dtype=float)
