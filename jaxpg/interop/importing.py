"""Mapping a PyTorch MLP's weights to the parameters of a built-in network."""

import logging

import jax
import numpy as np
from flax import nnx

from jaxpg.envs.spaces import Actions, Spaces
from jaxpg.errors import UserError
from jaxpg.interop.layouts import get_network_layout
from jaxpg.interop.state_dicts import ImportedWeights, LinearLayer
from jaxpg.networks.model import Model
from jaxpg.types import Params

logger = logging.getLogger("jaxpg")


def map_imported_weights(weights: ImportedWeights, model: Model, spaces: Spaces) -> dict[str, np.ndarray]:
    """Assign imported weights to the parameters of `model`. A critic of another architecture is omitted.

    Args:
        weights: The result of `parse_state_dict`.
        model: A built-in MLP.
        spaces: The environment's spaces.

    Returns:
        float32 arrays by parameter path, such as "network/policy/kernel", for `overlay_params`.

    Raises:
        UserError: The actor's sizes do not match the environment or `model`.
    """
    input_size, output_size = weights.actor[0].input_size, weights.actor[-1].output_size
    if (input_size, output_size) != (spaces.sizes.observation, spaces.sizes.outputs):
        raise UserError(
            f"state_dict has input_size={input_size}, output_size={output_size}; the environment needs"
            f" input_size={spaces.sizes.observation}, output_size={spaces.sizes.outputs}. Pass the --env that it was"
            " trained on."
        )
    arrays = {}
    if spaces.actions.kind == "continuous":
        weights = _rescale_outputs(weights, spaces.actions)
        if weights.log_std is not None:
            arrays["log_std"] = weights.log_std
    if any(field.scale != 1 for field in spaces.actor):
        logger.warning("Note: the imported network receives uint8 observations divided by 255.")
    for path, layer in _match_layers(weights, model).items():
        arrays |= {f"{path}/kernel": layer.kernel, f"{path}/bias": layer.bias}
    return {path: array.astype(np.float32) for path, array in arrays.items()}


def overlay_params(params: Params, arrays: dict[str, np.ndarray]) -> Params:
    """Return `params` with each leaf whose path is in `arrays`, from `map_imported_weights`, replaced."""

    def select_leaf(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array | np.ndarray:
        return arrays.get(jax.tree_util.keystr(path, simple=True, separator="/"), leaf).astype(leaf.dtype)

    return jax.tree.map_with_path(select_leaf, params)


def _rescale_outputs(weights: ImportedWeights, actions: Actions) -> ImportedWeights:
    """Convert from the environment's action units to the network's, in which the bounds are −1 and 1."""
    center, half_width = actions.compute_center_and_scale()
    half_width = np.where(half_width > 0, half_width, 1)
    head, log_std = weights.actor[-1], weights.log_std
    if log_std is not None:
        if log_std.size not in (1, head.output_size):
            raise UserError(
                f"state_dict's log_std has size {log_std.size}; it needs size 1 or {head.output_size}. Correct it, or"
                " save the state_dict without it."
            )
        log_std = log_std - np.log(half_width)
    head = head._replace(kernel=head.kernel / half_width, bias=(head.bias - center) / half_width)
    return weights._replace(actor=[*weights.actor[:-1], head], log_std=log_std)


def _match_layers(weights: ImportedWeights, model: Model) -> dict[str, LinearLayer]:
    """Return the imported layers by the path of the module that receives each."""
    network = nnx.eval_shape(lambda: model.make(model.sizes, nnx.Rngs(0)))
    paths = {id(module): "/".join(map(str, ("network", *path))) for path, module in nnx.iter_modules(network)}
    layout = get_network_layout(network)
    if not _have_same_sizes(layout.actor, weights.actor):
        raise UserError(f"The published network cannot have hidden={weights.hidden}. Omit --as-published.")
    actor = {paths[id(module)]: layer for module, layer in zip(layout.actor, weights.actor, strict=True)}
    critic = {paths[id(module)]: layer for module, layer in zip(layout.critic, weights.critic, strict=False)}
    shared_layers_agree = all(actor.get(path, layer) is layer for path, layer in critic.items())
    if _have_same_sizes(layout.critic, weights.critic) and shared_layers_agree:
        return actor | critic
    if critic:
        logger.warning("Note: state_dict's critic has another architecture, so this run's is initialized randomly.")
    return actor


def _have_same_sizes(modules: list[nnx.Linear], layers: list[LinearLayer]) -> bool:
    return [(module.in_features, module.out_features) for module in modules] == [layer.kernel.shape for layer in layers]
