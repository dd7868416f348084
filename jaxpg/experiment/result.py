"""What training returns, and what `load` reads from a run directory."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.config.schema import Config
from jaxpg.envs.spaces import Spaces
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.experiment.evaluator import EpisodeSet, check_episode_count, evaluate_stored_policies
from jaxpg.experiment.policy import Policy
from jaxpg.experiment.sweeps import apply_sweep_point, list_sweep_points, plan_env_groups
from jaxpg.networks.model import Model
from jaxpg.parallel.compile_cache import use_compile_cache
from jaxpg.parallel.devices import configure_devices
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.storage.metrics import read_metrics
from jaxpg.training.agent import Agent
from jaxpg.training.factories import make_config_environment, make_model, make_normalizer
from jaxpg.training.state import PolicyState
from jaxpg.training.step import use_matmul_precision
from jaxpg.types import Columns, PyTree

CHECKPOINT_NAMES = ("best", "last")


class RunLocation(NamedTuple):
    run: int
    stage: str
    """The last stage that trained the run."""
    row: int
    """The run's index among that stage's runs."""


class Result:
    """The runs of one job: their scores, their metrics and their policies.

    Attributes:
        config: The job's complete settings.
        summary: What summary.json holds. Until training has finished it has only `runs`, without scores.
        checkpoint: The whole state of training, as named arrays.
        run_directory: Where the job is stored, or None.
    """

    scores = ("best_eval_return", "eval_return", "sampled_return")
    """The keys of a run's scores."""
    chosen_by = "best_eval_return"
    """The key that decides which run is best."""
    stage_names: tuple[str, ...] = ()
    """The names for the `stage` column of the metrics, if there is one."""

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        summary: dict[str, PyTree],
        run_directory: Path | None = None,
        metrics: Columns | None = None,
        is_main_process: bool = True,
    ) -> None:
        self.config, self.checkpoint, self.summary, self.run_directory = config, checkpoint, summary, run_directory
        self._metrics, self.is_main_process = metrics, is_main_process
        # `load` replaces this check of the settings whose code is about to be imported.
        self.require_trusted_code: Callable[[Collection[str]], None] = lambda names: None

    def __repr__(self) -> str:
        return f"Result({self.config.family}, {len(self.runs)} runs, run_directory={self.run_directory})"

    @property
    def runs(self) -> list[dict[str, PyTree]]:
        """Each run's seed, swept settings, steps, status and scores."""
        return self.summary["runs"]

    @cached_property
    def metrics(self) -> Columns:
        """The columns of metrics.csv, each of shape (rows,). An empty cell is NaN."""
        return read_metrics(self.run_directory) if self.run_directory else self._metrics or {}

    @cached_property
    def best(self) -> int:
        """The index of the run with the best score or, before training has finished, with the best latest return."""
        scores = np.array([run.get(self.chosen_by) for run in self.runs], float)
        if np.isnan(scores).all() and "return" in self.metrics:
            has_return = ~np.isnan(self.metrics["return"])
            scores[self.metrics["run"][has_return]] = self.metrics["return"][has_return]
        ranks = [
            (run["steps"] > 0, run["status"] != "diverged", np.nan_to_num(score, nan=-np.inf))
            for run, score in zip(self.runs, scores, strict=True)
        ]
        return max(range(len(ranks)), key=ranks.__getitem__)

    def get_run_config(self, run: int) -> Config:
        """Return the settings that would train run number `run` alone."""
        point = list_sweep_points(self.config)[run // self.config.seeds]
        return apply_sweep_point(self.config, point).replace(seed=self.runs[run]["seed"], seeds=1)

    def locate_run(self, run: int | None) -> RunLocation:
        """Return where the checkpoint holds a run; by default the best."""
        run = self.best if run is None else run
        if not 0 <= run < len(self.runs):
            raise UserError(f"There is no run {run}: the runs are numbered from 0 to {len(self.runs) - 1}.")
        if run not in self._locations:
            raise UserError(f"Run {run} had not started when the last checkpoint was saved. Continue with --resume.")
        return self._locations[run]

    def policy(self, run: int | None = None, seed: int = 0, checkpoint: str = "best") -> Policy:
        """Return a trained policy.

        Args:
            run: The run's index; by default the best run.
            seed: Drives the policy's sampled actions.
            checkpoint: "best" for the weights that evaluated best during training, or "last".
        """
        location = self.locate_run(run)
        config = self.get_run_config(location.run)
        spaces, model = self._make_model(config, location.stage)
        policies = self._restore_policies(config, model, [location], checkpoint)
        return Policy(model, spaces, jax.tree.map(lambda x: x[0], policies), seed)

    def evaluate(
        self,
        episodes: int = 100,
        greedy: bool = True,
        seed: int = 0,
        checkpoint: str = "best",
        runs: Iterable[int] | None = None,
    ) -> np.ndarray:
        """Run fresh episodes, which are none of those that selected or scored the policies during training.

        Args:
            episodes: The number of episodes for each run.
            greedy: Take the mode of each action distribution; otherwise sample from it.
            seed: Another seed gives other episodes.
            checkpoint: "best" or "last", as for `policy`.
            runs: The indices of the runs; by default all. A run's episodes do not depend on this.

        Returns:
            The raw returns, of shape (runs, episodes). They are NaN for a run that has not started.
        """
        request = Config(eval_episodes=episodes, seed=seed)
        indices = range(len(self.runs)) if runs is None else [self.locate_run(run).run for run in runs]
        check_episode_count(len(indices), request.eval_episodes, "--episodes")
        self.require_trusted_code(("env", "network"))
        configure_devices()
        returns = {index: np.full(request.eval_episodes, np.nan) for index in indices}
        with use_compile_cache(), use_matmul_precision(self.config.precision):
            for config, group_runs in plan_env_groups(self.config, check=True):
                is_selected = np.array([x in returns and x in self._locations for x in group_runs.run_index.tolist()])
                if is_selected.any():
                    selected_runs = jax.tree.map(lambda x, rows=is_selected: x[rows], group_runs)
                    locations = [self._locations[index] for index in selected_runs.run_index.tolist()]
                    agent = self._make_agent(config, locations[0].stage)
                    policies = self._restore_policies(config, agent.model, locations, checkpoint)
                    episode_set = EpisodeSet.USER + request.seed
                    rows = evaluate_stored_policies(
                        agent, selected_runs, policies, episode_set, request.eval_episodes, greedy
                    )
                    returns.update(zip(selected_runs.run_index.tolist(), rows, strict=True))
        return np.reshape([returns[index] for index in indices], (len(indices), request.eval_episodes))

    def record_gif(
        self,
        path: str | os.PathLike[str],
        run: int | None = None,
        greedy: bool = True,
        seed: int = 0,
        checkpoint: str = "best",
    ) -> dict[str, PyTree]:
        """Write one episode as a GIF, and return its `steps`, its `return` and whether it is the `whole_episode`."""
        from jaxpg.experiment.animation import write_gif

        location = self.locate_run(run)
        self.require_trusted_code(("env", "network"))
        env = self._make_agent(self.get_run_config(location.run), location.stage).env
        return write_gif(Path(path), self.policy(location.run, seed, checkpoint), env, greedy, seed)

    def recommend(self, *arguments: PyTree, **options: PyTree) -> PyTree:
        """Only the result of a recommender implements this; see the recommender's guide."""
        raise UserError(f"This is a run of {self.config.family}. Only a run of --algo topk recommends items.")

    def evaluate_log(self, log: PyTree, **format_settings: PyTree) -> dict[str, PyTree]:
        """Only the result of a recommender implements this; see the recommender's guide."""
        raise UserError(f"This is a run of {self.config.family}, which is evaluated on episodes. Leave out --log.")

    def evaluation_tables(self, evaluation: dict[str, PyTree] | None = None) -> Sequence[PyTree]:
        """Return tables to show besides the scores, each as a title, a header and rows."""
        return []

    @cached_property
    def _locations(self) -> dict[int, RunLocation]:
        stages = self.checkpoint.record["stages"].items()
        return {run: RunLocation(run, name, row) for name, stage in stages for row, run in enumerate(stage["runs"])}

    def _make_model(self, config: Config, stage: str) -> tuple[Spaces, Model]:
        self.require_trusted_code(("network",))
        spaces = Spaces.from_json(self.checkpoint.record["stages"][stage]["spaces"])
        return spaces, make_model(config, spaces)

    def _make_agent(self, config: Config, stage: str) -> Agent:
        """The environment may be another than in training, so the network is built for the stored spaces."""
        env, (spaces, model) = make_config_environment(config), self._make_model(config, stage)
        return Agent(config, env.with_spaces(spaces), model, env.time_limit)

    def _restore_policies(
        self, config: Config, model: Model, locations: list[RunLocation], checkpoint: str
    ) -> PolicyState:
        """Return the runs' policies, stacked along a first axis. A run that has no best policy gives its last."""
        if checkpoint not in CHECKPOINT_NAMES:
            raise make_unknown_name_error("checkpoint", str(checkpoint), CHECKPOINT_NAMES)
        abstract = jax.eval_shape(lambda: PolicyState(model.init(jax.random.key(0)), make_normalizer(config, model)))
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), abstract)

        def restore_stage(stage: str) -> PolicyState:
            has_best = checkpoint == "best" and self.checkpoint.contains(f"{stage}/best")
            params_owner, normalizer_owner = ("best", "best") if has_best else ("learner", "collector")
            return PolicyState(
                self.checkpoint.restore(f"{stage}/{params_owner}/params", abstract.params),
                self.checkpoint.restore(f"{stage}/{normalizer_owner}/normalizer", abstract.normalizer),
            )

        stage_indices = {stage: index for index, stage in enumerate(dict.fromkeys(x.stage for x in locations))}
        return jax.tree.map(
            lambda *arrays: np.stack([arrays[stage_indices[x.stage]][x.row] for x in locations]),
            *map(restore_stage, stage_indices),
        )
