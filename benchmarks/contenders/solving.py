"""Train until an evaluation reaches the threshold: `python -m benchmarks.contenders.solving LIBRARY ENV SEED`.

Each library uses its own tuned hyperparameters. The process prints its result as one line of JSON, and exits at once.
The peers' hyperparameters are PPO's in rejax's configs/gymnax and in RL Baselines3 Zoo's hyperparams/ppo.yml.
"""

import json
import os
import sys
import time
from typing import Any, NamedTuple, NoReturn

RETURN_THRESHOLDS = {"CartPole-v1": 475, "Acrobot-v1": -100, "Pendulum-v1": -200}
EVALUATION_INTERVAL = 10_000
EVALUATION_EPISODES = 20

_REJAX_DISCRETE_SETTINGS = {
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
    "total_timesteps": 100_000,
    "agent_kwargs": {"activation": "tanh"},
}
REJAX_SETTINGS: dict[str, dict[str, Any]] = {
    "CartPole-v1": _REJAX_DISCRETE_SETTINGS,
    "Acrobot-v1": _REJAX_DISCRETE_SETTINGS | {"normalize_observations": True},
    "Pendulum-v1": {
        "num_envs": 100,
        "num_steps": 100,
        "num_epochs": 10,
        "num_minibatches": 10,
        "learning_rate": 1e-3,
        "max_grad_norm": 10,
        "total_timesteps": 750_000,
        "gamma": 0.995,
        "ent_coef": 0.0,
        "normalize_observations": True,
    },
}


class SB3Settings(NamedTuple):
    env_count: int
    total_timesteps: int
    ppo_arguments: dict[str, Any]


SB3_SETTINGS = {
    "CartPole-v1": SB3Settings(
        8,
        100_000,
        {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"learning_rate": lambda remaining: 1e-3 * remaining, "clip_range": lambda remaining: 0.2 * remaining},
    ),
    "Acrobot-v1": SB3Settings(16, 1_000_000, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    "Pendulum-v1": SB3Settings(
        4, 100_000, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
    ),
}


def report_and_exit(solved: bool, **timings: float) -> NoReturn:
    """Print the result and exit without cleanup, which is not part of the measurement."""
    print(json.dumps({"finished_at": time.time(), "solved": solved} | timings), flush=True)
    os._exit(0)


def solve_with_jaxpg(env: str, seed: int) -> None:
    import jaxpg
    import jaxpg.experiment.on_policy  # imports JAX, so that first_row_seconds excludes import time

    import_end_time = time.perf_counter()
    timings: dict[str, float] = {}

    def check_row(row: dict[str, Any]) -> None:
        timings.setdefault("first_row_seconds", time.perf_counter() - import_end_time)
        if row["eval_return"] is not None and row["eval_return"] >= RETURN_THRESHOLDS[env]:
            report_and_exit(True, **timings)

    jaxpg.fit(
        jaxpg.Config(env=env, seed=seed, eval_every=EVALUATION_INTERVAL, eval_episodes=EVALUATION_EPISODES), check_row
    )
    report_and_exit(False, **timings)


def solve_with_rejax(env: str, seed: int) -> None:
    import jax
    from rejax.evaluate import evaluate

    from benchmarks.contenders.with_rejax import create_ppo

    # jaxpg enables the persistent compile cache by default, so rejax gets it too.
    jax.config.update("jax_compilation_cache_dir", os.environ["JAXPG_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    algo = create_ppo(
        env, **REJAX_SETTINGS[env] | {"total_timesteps": EVALUATION_INTERVAL, "eval_freq": EVALUATION_INTERVAL}
    )

    def evaluate_greedy_policy(algo: Any, state: Any, key: Any) -> Any:
        def select_action(observation: Any, key: Any) -> Any:
            if algo.normalize_observations:
                observation = algo.normalize_obs(state.obs_rms_state, observation)
            return algo.actor.apply(state.actor_ts.params, observation[None], method="_action_dist").mode()[0]

        time_limit = algo.env_params.max_steps_in_episode
        return evaluate(select_action, key, algo.env, algo.env_params, EVALUATION_EPISODES, time_limit)[1].mean()

    algo = algo.replace(eval_callback=evaluate_greedy_policy)
    state = jax.tree.map(lambda x: x.astype(x.dtype), jax.jit(algo.init_state)(jax.random.PRNGKey(seed)))
    train = jax.jit(lambda state: algo.train(train_state=state))
    while state.global_step < REJAX_SETTINGS[env]["total_timesteps"]:
        state, returns = train(state)
        if returns[-1] >= RETURN_THRESHOLDS[env]:
            report_and_exit(True)
    report_and_exit(False)


def solve_with_sb3(env: str, seed: int) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = SB3_SETTINGS[env]
    wrap_envs: Any = VecNormalize if env == "Acrobot-v1" else lambda envs, **options: envs
    evaluation = EvalCallback(
        wrap_envs(make_vec_env(env, EVALUATION_EPISODES), training=False, norm_reward=False),
        StopTrainingOnRewardThreshold(RETURN_THRESHOLDS[env]),
        n_eval_episodes=EVALUATION_EPISODES,
        eval_freq=EVALUATION_INTERVAL // settings.env_count,
        verbose=0,
    )
    envs = wrap_envs(make_vec_env(env, settings.env_count))
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", **settings.ppo_arguments)
    model.learn(settings.total_timesteps, evaluation)
    report_and_exit(bool(evaluation.best_mean_reward >= RETURN_THRESHOLDS[env]))


SOLVERS = {"jaxpg": solve_with_jaxpg, "rejax": solve_with_rejax, "sb3": solve_with_sb3}

if __name__ == "__main__":
    SOLVERS[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
