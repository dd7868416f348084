"""Converts parameters, optimizer state and batches from jaxpg's layout to the PyTorch oracle's."""

import jax
import numpy as np
import torch

from torch_ref.corrected import episodic, networks, ppo

# On networks this small, threads only wait for each other.
torch.set_num_threads(1)

GRU_NAMES = {
    "from_input.weight": "weight_ih",
    "from_input.bias": "bias_ih",
    "from_state.weight": "weight_hh",
    "from_state.bias": "bias_hh",
}


def get_torch_name(path):
    name = ".".join(str(part.key) for part in path if part.key not in ("network", "layers"))
    name = name.replace("kernel", "weight")
    for jaxpg_name, oracle_name in GRU_NAMES.items():
        name = name.replace(jaxpg_name, oracle_name)
    return name


def to_torch_layout(tree):
    """Converts a pytree with the parameters' structure to the oracle's names and axis order."""
    leaves = {get_torch_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
    return {name: x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T for name, x in leaves.items()}


def make_random_params(model, rng):
    """Draws float32 parameters with no special structure and nonzero biases."""

    def sample_leaf(leaf):
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 25
        return np.float32(rng.normal(size=leaf.shape) / np.sqrt(fan_in))

    return jax.tree.map(sample_leaf, jax.eval_shape(model.init, jax.random.key(0)))


def set_constant_head(params, head, outputs):
    """Returns parameters whose "policy" or "value" head returns `outputs` for every input."""
    constants = {f"{head}.weight": 0, f"{head}.bias": outputs}
    return jax.tree.map_with_path(lambda path, x: np.full_like(x, constants.get(get_torch_name(path), x)), params)


def get_adam_moments(state):
    leaves, structure = jax.tree.flatten(state.params)
    boundaries = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def unflatten(flat):
        parts = np.split(np.asarray(flat), boundaries)
        return to_torch_layout(structure.unflatten([x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]))

    return unflatten(state.optimiser.mu), unflatten(state.optimiser.nu)


def flatten_jaxpg_state(state):
    """Returns every array of an updater's state, by name."""
    first_moment, second_moment = get_adam_moments(state)
    arrays = {"adam steps": state.optimiser.count}
    for name, weight in to_torch_layout(state.params).items():
        arrays |= {
            f"weight {name}": weight,
            f"adam m {name}": first_moment[name],
            f"adam v {name}": second_moment[name],
        }
    if hasattr(state, "tracker"):
        arrays |= {"tracker q": state.tracker.threshold.value, "tracker j": state.tracker.counter.to_numpy()}
    return arrays


def flatten_oracle_state(learner):
    arrays = {"adam steps": max(int(moments["step"]) for moments in learner.optimiser.state.values())}
    for name, weight in learner.model.named_parameters():
        # PyTorch keeps no moments for a parameter that the loss does not depend on.
        moments = learner.optimiser.state.get(weight, {})
        first_moment, second_moment = (moments.get(key, torch.zeros_like(weight)) for key in ("exp_avg", "exp_avg_sq"))
        for label, tensor in {"weight": weight, "adam m": first_moment, "adam v": second_moment}.items():
            arrays[f"{label} {name}"] = tensor.detach().numpy().copy()
    if isinstance(learner, episodic.UAAS):
        arrays |= {"tracker q": learner.threshold, "tracker j": learner.counter}
    return arrays


def compute_oracle_gradients(network, loss):
    names, weights = zip(*network.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return {name: gradient.numpy() for name, gradient in zip(names, gradients, strict=True)}


def make_oracle_network(spec, params):
    network = networks.ActorCritic(spec).double()
    network.load_state_dict({name: torch.tensor(x) for name, x in to_torch_layout(params).items()})
    return network


def to_tensor(x):
    x = torch.tensor(np.asarray(x))
    return x.double() if x.is_floating_point() else x


def to_oracle_observation(observation):
    return networks.Observation(*jax.tree.map(to_tensor, observation))


def to_oracle_action(action):
    """PyTorch's Bernoulli requires floats, and its other distributions accept them."""
    return to_tensor(action).double()


def to_oracle_rollout(batch):
    return ppo.Rollout(
        to_oracle_observation(batch.observation),
        to_oracle_action(batch.action),
        *map(to_tensor, (batch.reward, batch.terminated, batch.truncated)),
        to_oracle_observation(batch.next_observation),
        None if batch.memory is None else to_tensor(np.stack(batch.memory, 1)),
    )


def to_oracle_episodes(batch):
    """Converts a batch to a list of episodes without padding."""
    observations, last_observations = (
        to_oracle_observation(batch.observation),
        to_oracle_observation(batch.last_observation),
    )
    return [
        episodic.Episode(
            networks.Observation.concatenate(
                [
                    observations.select_rows((slice(length), index)),
                    last_observations.select_rows(slice(index, index + 1)),
                ]
            ),
            to_oracle_action(batch.action[:length, index]),
            batch.reward[:length, index].tolist(),
            bool(batch.terminated[index]),
        )
        for index, length in enumerate(batch.length)
        if length
    ]
