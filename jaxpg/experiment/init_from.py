"""Starting from a PyTorch file: the settings that it dictates, and the copy that a run directory keeps."""

import io
from pathlib import Path

import numpy as np

from jaxpg.config.schema import Config
from jaxpg.config.setting import format_flag
from jaxpg.errors import UserError, summarize_exception
from jaxpg.interop.state_dicts import StateDict, parse_state_dict, read_state_dict
from jaxpg.storage.atomic import write_atomically
from jaxpg.storage.run_directory import CONFIG

INITIAL_WEIGHTS = "initial_weights.npz"


def apply_imported_settings(config: Config) -> Config:
    """Set the network's shape from the file `config.init_from`, so that no preset changes the imported policy."""
    if not config.init_from or not config.uses("env"):  # other pipelines interpret init_from themselves
        return config
    path = Path(config.init_from)
    weights = parse_state_dict(read_state_dict(path))
    required: dict[str, object] = {"hidden": weights.hidden, "network": "mlp", "normalise_observations": False}
    if config.as_published:
        from jaxpg.training.published import get_published_hidden

        required |= {"hidden": get_published_hidden(config, weights.hidden), "activation": "relu"}
    elif "activation" in config.explicit_values:
        required["activation"] = config.activation
    elif weights.sequential and path.suffix == ".h5":  # the episodic agent's
        required["activation"] = "relu"
    else:
        raise UserError(f"{path} does not say which activation its network has. Add --activation tanh or relu.")
    for name, value in required.items():
        explicit_value = config.explicit_values.get(name, value)
        if name in config.sweep or explicit_value not in (value, "auto"):
            raise UserError(
                f"The policy in {path} needs {name} = {value}. Leave out {format_flag(name)}, also in --sweep."
            )
    if "shared_trunk" not in {*config.explicit_values, *config.sweep}:
        required["shared_trunk"] = weights.shared_trunk and not config.critic_keys
    return config.replace(**{name: value for name, value in required.items() if config.uses(name)})


def read_initial_tensors(config: Config) -> StateDict:
    """Read `config.init_from` or, on resume, the run's copy: a later group may start after the file is gone."""
    copy_path = Path(config.out, INITIAL_WEIGHTS)
    if not (config.out and copy_path.exists() and copy_path.with_name(CONFIG).exists()):
        return read_state_dict(Path(config.init_from))
    try:
        with np.load(copy_path) as stored:
            return dict(stored)
    except Exception as error:  # a damaged archive can fail in many ways
        raise UserError(
            f"{copy_path} is damaged ({summarize_exception(error)}). Delete it to read {config.init_from}."
        ) from error


def save_initial_tensors(run_directory: Path, tensors: StateDict) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **tensors)  # type: ignore[arg-type]
    write_atomically(run_directory / INITIAL_WEIGHTS, buffer.getvalue())
