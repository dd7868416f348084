import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import jaxpg
from jaxpg.maths.distributions import Gaussian
from jaxpg.training import external
from jaxpg.updaters.protocol import Rollout
from tests.helpers import flatten_params

BOX = spaces.Box(-np.inf, np.inf, (3,))
DICT = spaces.Dict({"position": BOX, "goal": spaces.Discrete(2), "action_mask": spaces.MultiBinary(3)})
ACTIONS = spaces.Discrete(3, start=1)


def make_learner(observation_space=BOX, action_space=ACTIONS, **settings):
    return jaxpg.Learner(observation_space, action_space, jaxpg.Config(**{"hidden": (4,)} | settings))


def collect_rollout(learner, seed, step_count=4, env_count=2):
    """Random Dict observations, with the learner's own actions. Each environment's last step ends an episode."""
    generator, shape = np.random.default_rng(seed), (step_count + 1, env_count)
    mask = generator.integers(2, size=(*shape, 3)) | np.eye(3, dtype=int)[generator.integers(3, size=shape)]
    observations = {"position": generator.normal(size=(*shape, 3)), "goal": np.ones(shape, int), "action_mask": mask}
    terminated = generator.random((step_count, env_count)) < 0.2
    starts = np.concatenate([np.zeros((1, env_count), bool), terminated])
    steps = [
        learner.sample_actions(jax.tree.map(lambda x, t=t: x[t], observations), starts[t], return_log_prob=True)
        for t in range(step_count)
    ]
    return {
        "observation": jax.tree.map(lambda x: x[:-1], observations),
        "action": np.stack([action for action, _ in steps]),
        "reward": generator.normal(size=terminated.shape),
        "terminated": terminated,
        "truncated": np.zeros_like(terminated),
        "next_observation": jax.tree.map(lambda x: x[1:], observations),
        "log_prob": np.stack([log_prob for _, log_prob in steps]),
    }


def make_episodes(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return {
        "observation": [generator.normal(size=(length, 3)) for length in lengths],
        "action": [generator.integers(1, 4, length) for length in lengths],
        "reward": [generator.normal(size=length) for length in lengths],
        "terminated": [index % 2 == 0 for index in range(len(lengths))],
        "truncated": [index % 2 == 1 for index in range(len(lengths))],
        "next_observation": list(generator.normal(size=(len(lengths), 3))),
    }


def test_recurrent_learner_replays_its_own_hidden_states_and_resumes_exactly(tmp_path):
    learner = make_learner(DICT, network="gru", epochs=1, minibatches=1, lr=0.05, critic_keys=["goal"])
    for seed in range(3):
        if seed == 2:
            collect_rollout(learner, 7)  # discarded
        rollout = collect_rollout(learner, seed)
        assert np.take_along_axis(rollout["observation"]["action_mask"], rollout["action"][..., None] - 1, -1).all()
        # The acting log-probabilities equal the updater's only if its hidden states and statistics are the same.
        assert learner.update_policy(**rollout)["kl"] < 1e-6
    for _ in range(2):
        learner.save_checkpoint(tmp_path)
    restored = jaxpg.Learner.load_checkpoint(tmp_path)
    metrics = [x.update_policy(**collect_rollout(x, 9)) for x in (learner, restored)]
    np.testing.assert_equal(*metrics)
    np.testing.assert_array_equal(flatten_params(restored.params), flatten_params(learner.params))
    assert jaxpg.load(tmp_path).runs[0]["steps"] == 24
    with pytest.raises(jaxpg.UserError, match="already holds a run"):
        make_learner().save_checkpoint(tmp_path)
    with pytest.raises(jaxpg.UserError, match="episode_start"):
        learner.sample_actions(jax.tree.map(lambda x: x[0], rollout["observation"]))


def set_entry(name, value, *path):
    def change_rollout(rollout):
        (rollout[name][path[0]] if path else rollout[name])[1, 0] = value

    return change_rollout


@pytest.fixture(scope="module")
def masked_learner():
    return make_learner(DICT)


@pytest.mark.parametrize(
    ("change_rollout", "message"),
    [
        (set_entry("reward", np.nan), r"reward\[1, 0\] = nan"),
        (set_entry("observation", np.inf, "position"), r"observation\['position'\]\[1, 0, 0\] = inf"),
        (set_entry("next_observation", 1e39, "position"), r"next_observation\['position'\]\[1, 0, 0\]"),
        (set_entry("observation", 2, "goal"), r"observation\['goal'\]\[1, 0\] = 2 is outside"),
        (set_entry("observation", 0, "action_mask"), "allows no action"),
        (set_entry("action", 0), r"action\[1, 0\] = 0 is outside"),
        (set_entry("reward", 3e38), "discarded"),
        (lambda x: x["observation"].update(action_mask=np.eye(3)[x["action"] % 3]), "is masked"),
        (lambda x: x.update(action=x["action"] + 0.5), "action.* is outside"),
        (lambda x: x.update(reward=x["reward"][..., None]), r"reward has shape \(4, 2, 1\)"),
        (lambda x: x.update(terminated=x["terminated"].T), r"terminated has shape \(2, 4\)"),
        (lambda x: x.update(truncated=x["reward"]), "neither True nor False"),
        (lambda x: x.update(reward=x["reward"].astype(str)), "reward has dtype"),
        (lambda x: x["observation"].pop("goal"), r"observation\['goal'\] is missing"),
    ],
)
def test_update_policy_names_bad_input_and_leaves_the_state_unchanged(change_rollout, message, masked_learner):
    rollout, params = jax.tree.map(np.copy, collect_rollout(masked_learner, 0)), flatten_params(masked_learner.params)
    change_rollout(rollout)
    with pytest.raises(jaxpg.UserError, match=message):
        masked_learner.update_policy(**rollout)
    np.testing.assert_array_equal(flatten_params(masked_learner.params), params)
    assert masked_learner.step_count == 0


def test_update_policy_compiles_a_bounded_number_of_episode_shapes():
    learner, generator = make_learner(algo="baseline"), np.random.default_rng(0)
    for seed in range(20):
        episodes = make_episodes(generator.integers(1, 250, generator.integers(3, 5)), seed)
        metrics = learner.update_policy(**episodes)
        assert metrics["return"] == pytest.approx(np.mean([x.sum() for x in episodes["reward"]]), abs=1e-4)
    assert learner._jitted_update._cache_size() <= 2


def test_update_policy_takes_episodes_as_lists_or_as_consecutive_steps():
    episodes, learners = make_episodes([5, 2, 9]), [make_learner(algo="uaas") for _ in range(2)]
    steps = {name: np.concatenate(episodes[name]) for name in ("observation", "action", "reward")}
    for name in ("terminated", "truncated", "next_observation"):
        steps[name] = np.zeros((16, *np.shape(episodes[name][0])))
        steps[name][[4, 6, 15]] = episodes[name]
    assert learners[0].update_policy(**episodes) == learners[1].update_policy(**steps)
    with pytest.raises(jaxpg.UserError, match="whole episodes"):
        learners[1].update_policy(**jax.tree.map(lambda x: x[:-1], steps))


def test_learner_takes_no_environment_preset_and_never_trains_at_a_zero_learning_rate():
    default, budgeted = make_learner(DICT, entropy_end=0.5), make_learner(DICT, steps=8, env="MountainCar-v0")
    assert (default.config.lr, default.config.lr_end) == (1e-3, 1)
    assert (budgeted.config.lr, budgeted.config.lr_end) == (1e-3, 0)
    budgeted.update_policy(**collect_rollout(budgeted, 0))
    with pytest.raises(jaxpg.UserError, match="learning rate is now 0"):
        budgeted.update_policy(**collect_rollout(budgeted, 1))


def test_sample_actions_gives_elements_of_the_box_whose_log_probs_the_updater_accepts():
    action_space = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.1]))
    learner, observation = make_learner(BOX, action_space, epochs=1, minibatches=1), np.ones((1, 64, 3))
    action, log_prob = learner.sample_actions(observation[0], return_log_prob=True)
    assert all(map(action_space.contains, action)) and (action == action_space.high).any()
    flags = np.zeros((1, 64))
    assert (
        learner.update_policy(observation, action[None], flags, flags, flags, observation, log_prob[None])["kl"] < 1e-6
    )


@pytest.mark.parametrize("rounding", [0, 0.25])
def test_restored_actions_have_the_distribution_of_the_unclipped_samples(rounding):
    mean, std = np.full((20_000, 1, 1), 0.6, np.float32), 0.8
    action = np.clip(np.random.default_rng(0).normal(mean, std), -1, 1).astype(np.float32)
    action = np.round(action / 0.5) * 0.5 if rounding else action
    intervals = external.ActionIntervals(*np.float32([[-1], [1], [rounding]]))
    distribution = Gaussian(mean, np.full_like(mean, np.log(std)))
    batch = Rollout(None, action, *[None] * 5)
    restored = jax.jit(external._restore_unclipped_actions)(batch, distribution, intervals, jax.random.key(0))
    assert stats.kstest((np.ravel(restored.action) - 0.6) / std, "norm").pvalue > 0.01
