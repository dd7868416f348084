"""Crossing a sweep with the seeds, and grouping the runs that can share one compiled program."""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxpg.config.files import to_plain_value
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.envs.protocol import Environment
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.parallel.population import RunSpec
from jaxpg.training.factories import make_config_environment
from jaxpg.types import PyTree

type SweepPoint = dict[str, PyTree]


class RunGroup(NamedTuple):
    config: Config
    """The settings that the group's runs have in common."""
    runs: RunSpec
    """One entry for each run. Its hyperparameters are the swept values in which the runs differ."""


def list_sweep_points(config: Config) -> list[SweepPoint]:
    """Return every combination of the swept values. The last name varies fastest."""
    return [dict(zip(config.sweep, values, strict=True)) for values in itertools.product(*config.sweep.values())]


def describe_runs(config: Config) -> list[dict[str, PyTree]]:
    """Return each run's seed and swept settings. Run i has seed number `i % seeds` at point `i // seeds`."""
    seeds = range(config.seed, config.seed + config.seeds)
    points = [{name: to_plain_value(x) for name, x in point.items()} for point in list_sweep_points(config)]
    return [{"seed": seed, "settings": point} for point in points for seed in seeds]


def format_sweep_point(point: Mapping[str, object]) -> str:
    """Return a label such as "lr=0.001 hidden=64x64"."""

    def format_value(value: object) -> str:
        return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return " ".join(f"{name}={format_value(value)}" for name, value in point.items())


def apply_sweep_point(config: Config, point: SweepPoint) -> Config:
    """Return the config at one point of its sweep. Names that are not settings are the environment's parameters."""
    settings = {name: value for name, value in point.items() if name in SETTINGS}
    env_params = {name: value for name, value in point.items() if name not in SETTINGS}
    return config.replace(**settings | ({"env_param": env_params} if env_params else {}), sweep={})


def plan_groups(
    config: Config,
    traced_env_params: Collection[str] = (),
    get_shape: Callable[[SweepPoint], Hashable] = lambda point: None,
) -> list[RunGroup]:
    """Group the runs. Points share a group if they differ only in traced values and `get_shape` is the same."""
    traced_names = [x for x in config.sweep if x in traced_env_params or (x in SETTINGS and SETTINGS[x].traced)]
    points = list_sweep_points(config)
    groups: dict[Hashable, list[int]] = {}
    for index, point in enumerate(points):
        static_values = [repr(value) for name, value in point.items() if name not in traced_names]
        groups.setdefault((*static_values, get_shape(point)), []).append(index)

    def make_group(indices: list[int]) -> RunGroup:
        point_index, seed_offset = np.repeat(indices, config.seeds), np.tile(np.arange(config.seeds), len(indices))
        values = {name: np.repeat([points[index][name] for index in indices], config.seeds) for name in traced_names}
        runs = RunSpec(
            run_index=(point_index * config.seeds + seed_offset).astype(np.int32),
            seed=(config.seed + seed_offset).astype(np.uint32),
            hyperparameters={n: x.astype(np.int32 if x.dtype.kind == "i" else np.float32) for n, x in values.items()},
        )
        return RunGroup(apply_sweep_point(config, points[indices[0]]), runs)

    return [make_group(indices) for indices in groups.values()]


def plan_env_groups(config: Config, check: bool = False) -> list[RunGroup]:
    """`plan_groups` for a config with an environment, whose parameters may be swept too."""
    param_names = [name for name in config.sweep if name not in SETTINGS]

    @cache
    def make_env_at(*value_indices: int) -> Environment:
        point = {name: config.sweep[name][index] for name, index in zip(param_names, value_indices, strict=True)}
        return make_config_environment(apply_sweep_point(config, point), check and not any(value_indices))

    def get_spaces(point: SweepPoint) -> Hashable:
        return make_env_at(*(config.sweep[name].index(point[name]) for name in param_names)).spaces

    try:
        first_env = make_env_at(*[0] * len(param_names))
    except UserError as error:
        if unknown_names := [name for name in param_names if repr(name) in str(error)]:
            known_names = [*SETTINGS, *sorted(make_config_environment(config).traceable_params)]
            kind = "setting or environment parameter in --sweep"
            raise make_unknown_name_error(kind, unknown_names[0], known_names) from error
        raise
    numeric_names = [name for name in param_names if all(type(x) in (int, float) for x in config.sweep[name])]
    return plan_groups(config, first_env.traceable_params.intersection(numeric_names), get_spaces)
