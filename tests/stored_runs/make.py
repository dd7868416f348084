"""Record small run directories in the current format: `python -m tests.stored_runs.make`.

The directories of a released format represent the runs that users hold, and must never be recorded again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxpg
from jaxpg.config.files import FORMAT

COMMON = {"steps": 1024, "hidden": (8,), "eval_episodes": 4, "log_every": 256, "keep_checkpoints": 2}
PPO = COMMON | {"num_envs": 4, "rollout_steps": 16, "epochs": 2, "minibatches": 2, "lr": 1e-2}
EPISODIC = COMMON | {"num_envs": 4, "lr": 1e-2}
NORMALIZED = {"normalise_observations": True, "normalise_rewards": True}
POLICY_RUNS = {
    "mlp": PPO | NORMALIZED | {"env": "Pendulum-v1"},
    "cnn": PPO | {"env": "Breakout-MinAtar", "network": "cnn", "hidden": (4,), "shared_trunk": True},
    "gru": PPO | NORMALIZED | {"env": "Pendulum-v1", "network": "gru"},
    "dict-mask": PPO | {"env": "tests.stored_runs.environments:MaskedDoors", "critic_keys": ["answer"]},
    "reinforce": EPISODIC | {"algo": "reinforce"},
    "baseline": EPISODIC | {"algo": "baseline", "advantage": "gae"},
    "uaas": EPISODIC | {"algo": "uaas"},
    "published-uaas": COMMON | {"algo": "uaas", "as_published": True},
    "published-ppo": COMMON | {"algo": "ppo", "as_published": True},
    "sweep": PPO | {"sweep": {"hidden": [(8,), (4, 4)], "gravity": [9.8, 5.0]}, "seeds": 2, "eval_every": 512},
    "gymnasium": PPO | NORMALIZED | {"env": "gymnasium:CartPole-v1"},
}
RECOMMENDER_RUNS = {
    "recommender": {"algo": "topk", "steps": 4096, "batch_rows": 256, "width": 8, "window": 4},
    "published-recommender": {"algo": "topk", "as_published": True, "steps": 240, "batch_rows": 20, "hidden": (2,)},
}
OBSERVATION_COUNT = 16


def make_observations(settings):
    generator = np.random.default_rng(0)
    env = settings.get("env", "CartPole-v1")
    if env.endswith("MaskedDoors"):
        mask = generator.integers(2, size=(OBSERVATION_COUNT, 4)) | np.eye(4, dtype=int)[np.arange(16) % 4]
        noise = generator.uniform(-1, 1, (OBSERVATION_COUNT, 2)).round(3)
        return {"cue": generator.integers(-1, 2, OBSERVATION_COUNT), "noise": noise, "action_mask": mask}
    if env == "Breakout-MinAtar":
        return (generator.random((OBSERVATION_COUNT, 10, 10, 4)) < 0.1).astype(int)
    bounds = np.array([1, 1, 8] if env == "Pendulum-v1" else [2, 2, 0.2, 2])
    return generator.uniform(-bounds, bounds, (OBSERVATION_COUNT, len(bounds))).round(3)


def compute_actions(result, observations):
    """Greedy actions of each run's policy, over two steps so that a recurrent network's state matters."""
    actions = []
    for run in range(len(result.runs)):
        policy = result.policy(run)
        state = policy.step(observations, None)[1]
        actions.append(policy.step(observations, state)[0].tolist())
    return actions


def compute_parameter_norms(result):
    policies = [result.policy(run, checkpoint="last") for run in range(len(result.runs))]
    return [[float(np.linalg.norm(leaf)) for leaf in jax.tree.leaves(policy.params)] for policy in policies]


def record_policy_run(run_directory, settings):
    result = jaxpg.fit(jaxpg.Config(**settings, out=run_directory))
    observations = make_observations(settings)
    with tempfile.TemporaryDirectory() as scratch:
        resumed = jaxpg.resume(shutil.copytree(run_directory, Path(scratch, "run")), steps=1280)
    return {
        "observations": jax.tree.map(np.ndarray.tolist, observations),
        "actions": compute_actions(result, observations),
        "best": result.best,
        "parameter_norms": compute_parameter_norms(result),
        "resumed_parameter_norms": compute_parameter_norms(resumed),
    }


def record_recommender_run(run_directory, settings):
    generator = np.random.default_rng(0)
    lines = ["user,item,rating,timestamp"]
    for user in range(40):
        items = (generator.integers(30) + np.cumsum(generator.integers(1, 3, 14))) % 30
        lines += [
            f"{user:03d},i{item},{generator.integers(1, 6)},{1_700_000_000 + 60 * index + user}"
            for index, item in enumerate(items)
        ]
    log_path = Path("ratings.csv")
    log_path.write_text("\n".join(lines) + "\n")
    try:
        result = jaxpg.fit(jaxpg.Config(**settings, log=log_path, out=run_directory))
    finally:
        log_path.unlink()
    users = ["000", "007", "039"]
    table = result.recommend(users=users, k=5)
    return {"users": users, "items": table["item"].to_list(), "scores": table["score"].to_list()}


def main():
    root = Path(__file__).with_name(f"format-{FORMAT}")
    for runs, record_run in ((POLICY_RUNS, record_policy_run), (RECOMMENDER_RUNS, record_recommender_run)):
        for name, settings in runs.items():
            if not (run_directory := root / name).exists():
                expected = record_run(run_directory, settings)
                (run_directory / "expected.json").write_text(json.dumps(expected) + "\n")
                (run_directory / ".lock").unlink(missing_ok=True)
                for receipt in run_directory.rglob("commit_success.txt"):
                    receipt.write_text("")  # Orbax writes the absolute path there


if __name__ == "__main__":
    main()
