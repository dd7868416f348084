import jax
import numpy as np
import pytest
from PIL import Image

from jaxpg.envs.registry import make_environment
from jaxpg.errors import UserError
from jaxpg.experiment.animation import write_gif
from jaxpg.experiment.policy import Policy
from jaxpg.networks.actor_critic import Architecture
from jaxpg.networks.model import Model
from jaxpg.storage.outputs import require_replaceable
from jaxpg.training.normalization import NormalizerState
from jaxpg.training.state import PolicyState


def record_episode(name, path, kind="mlp"):
    """Record eight random steps."""
    env = make_environment(name, time_limit=8, check=False)
    model = Model.of(Architecture(kind, (4,)), env.spaces.sizes, env.spaces.head())
    params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(model.init, jax.random.key(0)))
    return write_gif(path, Policy(model, env.spaces, PolicyState(params, NormalizerState())), env, False, 0)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("Pendulum-v1", "gru"), ("Breakout-MinAtar", "mlp"), ("PointRobot-misc", "mlp"), ("gymnasium:CartPole-v1", "mlp")],
)
def test_write_gif_animates_each_kind_of_renderer(tmp_path, name, kind):
    episode = record_episode(name, tmp_path / "episode.gif", kind)
    assert episode["whole_episode"]
    with Image.open(tmp_path / "episode.gif") as gif:
        # Pillow merges frames that are the same.
        assert 3 < gif.n_frames <= episode["steps"] + 1 <= 9
        assert min(gif.size) >= 320
    require_replaceable(tmp_path / "episode.gif", "evaluate")
    with pytest.raises(UserError, match=r"not from jaxpg\.report"):
        require_replaceable(tmp_path / "episode.gif", "report")


def test_write_gif_rejects_an_environment_without_a_renderer(tmp_path):
    with pytest.raises(UserError, match="cannot be rendered"):
        record_episode("Blackjack-v1", tmp_path / "episode.gif")
    assert not list(tmp_path.iterdir())
