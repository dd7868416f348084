"""Evaluating many runs on any number of episodes, in batches of a fixed size."""

import contextlib
import enum
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

from jaxpg.envs.protocol import Environment
from jaxpg.errors import UserError
from jaxpg.parallel.compiling import Compiler
from jaxpg.parallel.devices import get_devices
from jaxpg.parallel.population import RunSpec
from jaxpg.parallel.sharding import ShardingPlan, WorkloadSize
from jaxpg.training.acting import Actor
from jaxpg.training.agent import Agent
from jaxpg.training.evaluation import EpisodeScores, score_episodes
from jaxpg.training.factories import count_envs
from jaxpg.training.state import PolicyState
from jaxpg.training.step import KeyPurpose

MAX_EVALUATION_EPISODES = 2**25
# A batch holds a tenth of the episodes within these bounds, so that one batch is a cheap evaluation by itself.
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 32, 1024


class EpisodeSet(enum.IntEnum):
    """Disjoint sequences of a run's evaluation episodes. `Result.evaluate(seed=s)` uses number `USER + s`."""

    GREEDY = 0
    SAMPLED = 1
    SELECTION = 2
    CONFIRMATION = 3
    USER = 4


class _BatchRequest(NamedTuple):
    episode_set: np.uint32
    batch_index: np.uint32
    greedy: np.bool_


def check_episode_count(run_count: int, episode_count: int, flag: str) -> None:
    """Raise UserError if an evaluation has more episodes than the limit, over all runs."""
    if run_count * episode_count > MAX_EVALUATION_EPISODES:
        raise UserError(
            f"Evaluating {run_count:,} runs on {episode_count:,} episodes each is {run_count * episode_count:,}"
            f" episodes; the limit is {MAX_EVALUATION_EPISODES:,}. Lower {flag} or the number of runs."
        )


def choose_batch_size(agent: Agent, episode_count: int) -> int:
    """Return how many episodes run side by side. A Gymnasium environment gets no more copies than in training."""
    if agent.env.on_host:
        return min(count_envs(agent.config), episode_count)
    max_size = min(max(episode_count // 10, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
    return math.ceil(episode_count / math.ceil(episode_count / max_size))


def compile_evaluation(
    agent: Agent, runs: RunSpec, policies: PolicyState, batch_size: int, plan: ShardingPlan, compiler: Compiler
) -> Future[Compiled]:
    """Start compiling one batch of episodes for a slice of runs. Of `policies` only the shapes matter."""

    def evaluate_run(per_run: tuple[RunSpec, PolicyState], request: _BatchRequest) -> EpisodeScores:
        run, policy = per_run
        key = jax.random.key(run.seed)
        for data in (KeyPurpose.EVALUATION, request.episode_set, request.batch_index):
            key = jax.random.fold_in(key, data)
        actor = Actor(agent.get_env(run.hyperparameters), agent.model, batch_size)  # type: ignore[arg-type]
        return score_episodes(actor, policy, key, request.greedy)

    request = _BatchRequest(np.uint32(0), np.uint32(0), np.True_)
    return compiler.compile(plan.jit_over_runs(evaluate_run).trace(plan.get_abstract_slice((runs, policies)), request))


class Evaluator(NamedTuple):
    """Calls a program from `compile_evaluation`."""

    program: Compiled
    plan: ShardingPlan
    batch_size: int
    env: Environment
    after_batch: Callable[[], None] = lambda: None

    def score_policies(
        self, runs: RunSpec, policies: PolicyState, episode_set: int, episode_count: int, greedy: bool = True
    ) -> EpisodeScores:
        """Run the first `episode_count` episodes of a set.

        Args:
            runs: The runs, whose seeds determine the episodes.
            policies: NumPy arrays whose first axis is the runs.
            episode_set: An `EpisodeSet`, or a number above it.
            episode_count: The episodes of each run.
            greedy: Take the mode of each action distribution, or else sample from it.

        Returns:
            NumPy arrays of shape (runs, episode_count).
        """
        run_count, slice_scores = len(runs.seed), []
        for host_slice in self.plan.split_runs((runs, policies), run_count):
            device_slice, batches = self.plan.put_slice(host_slice), []
            for batch_index in range(math.ceil(episode_count / self.batch_size)):
                request = _BatchRequest(np.uint32(episode_set), np.uint32(batch_index), np.bool_(greedy))
                batches.append(self.plan.join_runs([self.program(device_slice, request)], self.plan.slice_size))
                self.env.raise_pending_error()
                self.after_batch()
            slice_scores.append(jax.tree.map(lambda *parts: np.concatenate(parts, 1)[:, :episode_count], *batches))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:run_count], *slice_scores)


def evaluate_stored_policies(
    agent: Agent, runs: RunSpec, policies: PolicyState, episode_set: int, episode_count: int, greedy: bool
) -> np.ndarray:
    """Compile an evaluation, run it and close the environment. Returns raw returns of shape (runs, episode_count)."""
    config, model, batch_size = agent.config, agent.model, choose_batch_size(agent, episode_count)
    working_bytes = 4 * (4 * batch_size * (model.sizes.critic_observation + sum(config.hidden)) + model.parameter_count)
    size = WorkloadSize(1, batch_size, model.parameter_count, working_bytes, not agent.env.on_host)
    plan = ShardingPlan.choose(get_devices(), len(runs.seed), size)
    with Compiler(plan.platform) as compiler:
        program = compile_evaluation(agent, runs, policies, batch_size, plan, compiler).result()
    with contextlib.closing(agent.env):
        evaluator = Evaluator(program, plan, batch_size, agent.env)
        scores = evaluator.score_policies(runs, policies, episode_set, episode_count, greedy)
    warn_about_cut_episodes(int(scores.was_cut.sum()), agent.env)
    return np.asarray(scores.episode_return, float)


def warn_about_cut_episodes(cut_count: int, env: Environment) -> None:
    if cut_count:
        logging.getLogger("jaxpg").warning(
            "%s evaluation episodes had not ended after %s steps and were cut there, so their returns are partial."
            " Train with --max-episode-steps to choose the length.",
            f"{cut_count:,}",
            f"{env.time_limit:,}",
        )
