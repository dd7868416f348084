"""A PyTorch weight file, opened as if it were a trained run."""

import jax
import numpy as np

from jaxpg.config.schema import Config
from jaxpg.experiment.init_from import apply_imported_settings, read_initial_tensors
from jaxpg.experiment.result import Result
from jaxpg.interop.importing import map_imported_weights, overlay_params
from jaxpg.interop.state_dicts import parse_state_dict
from jaxpg.parallel.devices import configure_devices
from jaxpg.storage.checkpoints import Checkpoint
from jaxpg.training.factories import make_config_environment, make_model


def load_weight_file(config: Config) -> Result:
    """Return a result with one run, whose policy is the one in the file `config.init_from`, untrained."""
    configure_devices()
    config = apply_imported_settings(config)
    spaces = make_config_environment(config, check=True).spaces
    model = make_model(config, spaces)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, jax.random.key(0)))
    params = overlay_params(zeros, map_imported_weights(parse_state_dict(read_initial_tensors(config)), model, spaces))
    checkpoint = Checkpoint({"stages": {"group0": {"runs": [0], "spaces": spaces}}}, {})
    checkpoint.store("group0/learner/params", jax.tree.map(lambda x: x[None], params))
    return Result(config, checkpoint, {"runs": [{"seed": config.seed, "settings": {}, "steps": 0, "status": "ok"}]})
