"""recorded originals = torch_ref.published = jaxpg as published. Every size, setting and draw comes from the files."""

import jax
import numpy as np
import pytest

from jaxpg.interop.port_check import first_difference
from tests.parity.recordings import TOLERANCE, Recording
from tests.parity.replay_jaxpg import flatten_params, make_case, replay_jaxpg
from tests.parity.replay_torch import replay_torch

pytestmark = pytest.mark.usefixtures("float64")


def assert_matches(actual, expected):
    difference = first_difference([actual], [expected], TOLERANCE)
    assert difference is None, f"{difference.quantity} {difference.reason}"


def select_most_complete(recordings, family):
    """Returns the recording of that family with the most kinds of output."""
    candidates = [recording for recording in recordings.values() if recording.family == family]
    assert candidates, f"There is no {family} recording."
    return max(candidates, key=lambda recording: len({key.split("/", 1)[1] for key in recording.outputs}))


def get_final_params(outputs, initial):
    """Returns the last `after` of each parameter, without any axis over minibatches or calls."""
    after = {
        key.split("/after/")[1]: (key, x)
        for key, x in sorted(outputs.items(), key=_get_update_order)
        if "/after/" in key
    }
    return {name: np.reshape(after[name][1], (-1, *x.shape))[-1] for name, x in initial.items()}


def _get_update_order(item):
    prefix = item[0].split("/")[0]
    return len(prefix), prefix


def test_torch_ref_reproduces_golden_recording(recording):
    assert_matches(replay_torch(recording), recording.outputs)


def test_jaxpg_reproduces_golden_recording(recording):
    assert_matches(replay_jaxpg(recording), recording.outputs)


@pytest.mark.parametrize("family", ["episodic", "uaas", "ppo", "recnn"])
def test_golden_run_is_unchanged_by_vmap(recordings, family):
    """Settings are traced, the runs' episodes differ in length, and the padding spans whole blocks."""
    recording = select_most_complete(recordings, family)
    variation = recording.make_variation()
    cases = [make_case(run, padding=70) for run in (recording, variation)]
    hyperparameters = [
        {name: x for name, x in case.settings._asdict().items() if isinstance(x, float)} for case in cases
    ]

    def train(hyperparameters, params, inputs):
        updater = cases[0].factory(cases[0].settings._replace(**hyperparameters))
        return jax.lax.scan(lambda state, x: updater.update(state, *x), updater.init(params), inputs)[0].params

    def stack_trees(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    runs = [
        (hyperparameters, case.params, stack_trees(case.inputs))
        for hyperparameters, case in zip(hyperparameters, cases, strict=True)
    ]
    weights = flatten_params(jax.device_get(jax.jit(jax.vmap(train))(*stack_trees(runs))))
    for run, outputs in enumerate([recording.outputs, replay_torch(variation)]):
        assert_matches({name: x[run] for name, x in weights.items()}, get_final_params(outputs, recording.initial))


def test_recnn_with_dropout_matches_torch_ref_on_golden_batches(recordings):
    recording, rng = Recording(select_most_complete(recordings, "recnn").arrays), np.random.default_rng(0)
    for call in recording.inputs:
        for name in ("reward_kept", "critic_kept"):
            call[name] = tuple(
                rng.random((len(call["state"]), width)) < 0.5 for width in recording.get_hidden_widths("critic")
            )
    expected = replay_torch(recording, dropout=0.5)
    assert np.abs(expected["step/value_loss"] - recording.outputs["step/value_loss"]).max() > 1e-3
    assert_matches(replay_jaxpg(recording, dropout=0.5), expected)


@pytest.mark.parametrize("family", ["episodic", "uaas", "ppo"])
def test_golden_episodes_spanning_several_blocks_match_torch_ref(recordings, family):
    """The recorded episodes may each fit in one of the blocks in which jaxpg evaluates its networks."""
    recording = Recording(select_most_complete(recordings, family).arrays)
    concatenated = {
        name: np.concatenate([episode[name] for episode in recording.inputs]) for name in recording.inputs[0]
    }
    recording.inputs = []
    for length in (70, 32):
        episode = {name: np.resize(x, (length, *x.shape[1:])) for name, x in concatenated.items()}
        # Scaled so that the losses, which grow with T², stay small enough for an absolute bound.
        episode["reward"] = episode["reward"] / length
        # The recorded old log-probabilities belong to other weights, and could give ratios of any size.
        episode["old_logp"] = np.full(length, np.log(0.5))
        recording.inputs.append(episode | {"perm": np.random.default_rng(length).permutation(length)})
    assert_matches(replay_jaxpg(recording, padding=0), replay_torch(recording))
