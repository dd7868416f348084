"""Resolving the settings that the user gave into a complete, consistent config."""

import logging
import math
import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jaxpg.config.algorithms import ALGORITHMS
from jaxpg.config.schema import MAX_RUNS, SETTINGS, Config
from jaxpg.config.setting import format_flag
from jaxpg.errors import UserError

ROWS_PER_RUN = 100
MIN_STEPS_PER_ROW = 2048

logger = logging.getLogger("jaxpg")

type Preset = dict[str, object]


class PresetTables(NamedTuple):
    """The content of presets.toml."""

    suites: dict[str, list[str]]
    """For each suite's level, the patterns of `Config.env` that it applies to."""
    groups: dict[str, dict[str, Preset]]
    """The settings by group and level."""


@cache
def _read_presets() -> PresetTables:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return PresetTables(tables.pop("suites"), tables)


def _list_env_levels(env: str) -> list[str]:
    """Returns the levels for the environment `env`: its suites, its name without a version, and its name."""
    suites = [level for level, patterns in _read_presets().suites.items() if any(fnmatchcase(env, x) for x in patterns)]
    name = env.removeprefix("gymnasium:")
    return [*suites, re.sub(r"-v\d+$", "", name), name]


def _list_presets(config: Config, env_preset: bool) -> list[Preset]:
    """Returns the tables of presets.toml that apply, from the most general to the most specific."""
    env_levels = _list_env_levels(config.env) if env_preset and isinstance(config.env, str) else []
    groups = config.algorithm.variant_preset_groups.get(config.variant, config.algorithm.preset_groups)
    levels = ["plain", "default", *env_levels] if config.preset else ["plain"]
    return [_read_presets().groups.get(group, {}).get(level, {}) for level in levels for group in groups]


def resolve_config(config: Config, env_preset: bool = True) -> Config:
    """Applies the preset to the settings that were not given. The function is idempotent.

    Args:
        config: The user's settings.
        env_preset: Whether the settings tuned for `config.env` apply, besides the algorithm's.

    Returns:
        A config with a budget, in which every value from the preset is explicit.

    Raises:
        UserError: The settings cannot be combined.
    """
    _validate_combination(config)
    resolved = Config()
    for preset in _list_presets(config, env_preset):
        resolved = resolved.replace(**{name: value for name, value in preset.items() if config.uses(name)})
    resolved = resolved.replace(**config.explicit_values)
    if resolved.uses("minibatches") and "minibatches" not in {*config.explicit_values, *config.sweep}:
        # Lower the preset's count to a divisor of the batch size that the user chose.
        row_count = count_minibatch_rows(resolved)
        divisors = [count for count in range(1, resolved.minibatches + 1) if row_count % count == 0]
        resolved = resolved.replace(minibatches=max(divisors))
    if not resolved.log_every and resolved.algorithm.batch != "log":  # a log's budget is unknown until it is read
        min_period = MIN_STEPS_PER_ROW if resolved.unit == "steps" else 1
        resolved = resolved.replace(log_every=max(resolved.budget // ROWS_PER_RUN, min_period))
    return resolved


def count_minibatch_rows(config: Config, recurrent: bool = False) -> int:
    """Returns the number of rows that `minibatches` divides: transitions, or sequences for a recurrent network."""
    return config.num_envs * (1 if recurrent or config.network == "gru" else config.rollout_steps)


def count_runs(config: Config) -> int:
    """Returns the number of seeds times the number of sweep points."""
    return config.seeds * math.prod(map(len, config.sweep.values()))


def _validate_combination(config: Config) -> None:
    if (run_count := count_runs(config)) > MAX_RUNS:
        raise UserError(
            f"{run_count:,} runs are too many: the limit is {MAX_RUNS:,}. Use fewer --seeds or sweep values."
        )
    algo_flags = f"--algo {config.algo}" + (" --as-published" if config.as_published else "")
    for name in config.sweep:
        if name in SETTINGS and not config.uses(name):
            raise UserError(f"{name} has no effect on {algo_flags}, so it cannot be swept. Remove it from --sweep.")
    if "log" in config.explicit_values and not config.uses("log"):
        log_algo = next(family for family, algorithm in ALGORITHMS.items() if "log" in algorithm.settings)
        raise UserError(f"--algo {config.algo} learns in an environment. To learn from --log, add --algo {log_algo}.")
    if config.algorithm.validate_config:
        config.algorithm.validate_config(config)
    if "variant" in config.explicit_values and not config.as_published:
        raise UserError("--variant selects one of the published updaters. Add --as-published.")
    if config.variant.startswith("uaas") and config.variant not in config.algorithm.variant_preset_groups:
        raise UserError(f"--variant {config.variant} is a form of reinforce. For {config.algo}, use column or flat.")
    _validate_hosts(config)
    if unused_flags := [format_flag(x) for x in config.explicit_values if not config.uses(x)]:
        logger.warning("Note: %s does not use %s.", algo_flags, ", ".join(unused_flags))


def _validate_hosts(config: Config) -> None:
    if config.process_id >= config.processes or (config.processes > 1) != bool(config.coordinator):
        raise UserError(
            "Multi-host training needs --coordinator HOST:PORT, --processes N above 1 and a --process-id below N."
        )
    host, _, port = config.coordinator.rpartition(":")
    if config.coordinator and not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator must be HOST:PORT, such as 127.0.0.1:1234, not {config.coordinator!r}.")
