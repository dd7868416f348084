"""Solve CartPole with your own Gymnasium loop and a `Learner`: `python own_loop.py`."""

import gymnasium
import numpy as np

import jaxpg

ENV_COUNT, ROLLOUT_STEPS, TOTAL_STEPS = 8, 32, 60_000

envs = gymnasium.make_vec(
    "CartPole-v1", ENV_COUNT, "sync", vector_kwargs={"autoreset_mode": gymnasium.vector.AutoresetMode.DISABLED}
)
config = jaxpg.Config(
    steps=TOTAL_STEPS, epochs=10, minibatches=1, lr=3e-3, gae_lambda=0.8, entropy_weight=0, out="runs/own-loop"
)
learner = jaxpg.Learner(envs.single_observation_space, envs.single_action_space, config)

observation, _ = envs.reset(seed=0)
while learner.step_count < TOTAL_STEPS:
    transitions = []
    for _ in range(ROLLOUT_STEPS):
        action = learner.sample_actions(observation)
        next_observation, reward, terminated, truncated, _ = envs.step(action)
        transitions.append((observation, action, reward, terminated, truncated, next_observation))
        done = terminated | truncated
        observation = envs.reset(options={"reset_mask": done})[0] if done.any() else next_observation
    metrics = learner.update_policy(*map(np.stack, zip(*transitions, strict=True)))
    if metrics["updates"] % 40 == 0:
        print(f"step {metrics['step']}: entropy {metrics['entropy']:.3f}")
envs.close()

learner.save_checkpoint()
print("mean return:", jaxpg.load("runs/own-loop", env="gymnasium:CartPole-v1").evaluate(episodes=20).mean())
