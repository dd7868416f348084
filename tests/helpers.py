"""Small configs and commands for tests."""

import subprocess
import sys

import jax
import numpy as np

import jaxpg


def make_small_config(**settings):
    """A config that trains in milliseconds. Tests that keep its shapes share one compiled program."""
    config = jaxpg.Config(**{"steps": 1024, "hidden": (8,), "eval_episodes": 4, "log_every": 256} | settings)
    shapes = {"num_envs": 4, "rollout_steps": 16, "epochs": 2, "minibatches": 2}
    return config.replace(**{name: x for name, x in shapes.items() if config.uses(name) and name not in settings})


def run_command(name, *arguments, **options):
    command = [sys.executable, "-m", f"jaxpg.{name}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def flatten_params(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def get_weights(result, run=0, checkpoint="last"):
    return flatten_params(result.policy(run, checkpoint=checkpoint).params)
