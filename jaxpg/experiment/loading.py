"""Opening a run directory."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from jaxpg.config.references import require_trusted_code
from jaxpg.config.schema import Config
from jaxpg.errors import UserError
from jaxpg.experiment.pipeline import get_pipeline_type
from jaxpg.experiment.result import Result
from jaxpg.storage.checkpoints import load_latest_checkpoint
from jaxpg.storage.run_directory import read_stored_config


def load(
    run_directory: str | os.PathLike[str],
    env: object = None,
    network: object = None,
    updater: object = None,
    trust_code: bool = False,
    env_param: Mapping[str, object] | None = None,
) -> Result:
    """Open a run directory at its latest checkpoint, even while it trains. Nothing is written.

    Args:
        run_directory: The run's `out`.
        env: The environment to evaluate in: the object that the run was made with, or any other with the same spaces.
        network: The network's class, if the run was made with your own.
        updater: Your own updater. Acting and evaluating do not need it.
        trust_code: Allow importing the modules that the run names as `module:name`. Without it, whatever needs such a
            module raises UserError, unless the same reference is given here again.
        env_param: Parameters of the environment, over the stored ones. Those that were objects must be given again.

    Returns:
        The same kind of result as `fit` returns.
    """
    path = Path(run_directory)
    read_stored_config(path)
    checkpoint, _ = load_latest_checkpoint(path)
    if not checkpoint:
        raise UserError(f"{path} has no checkpoint yet. Wait for one, or continue with --resume {path}.")
    stored = Config.from_stored_settings(checkpoint.record["settings"])
    arguments = {"env": env, "network": network, "updater": updater, "env_param": env_param}
    # A swept setting stays swept, since the sweep numbers the runs.
    overrides = {name: value for name, value in arguments.items() if value is not None and name not in stored.sweep}
    config = stored.replace(**overrides)
    result = get_pipeline_type(config).open_result(config, checkpoint, path)
    result.require_trusted_code = partial(require_trusted_code, stored, overrides, trust_code, path)
    return result
