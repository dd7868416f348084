"""Every memory layout computes the values and derivatives of the plain Flax layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxpg.networks import cpu_kernels
from jaxpg.networks.layers import Convolutions, Dense

pytestmark = pytest.mark.usefixtures("float64")


def make_random_layer(make_layer):
    """Returns a layer's graph and random parameters, without compiling its initializers."""
    graph, abstract_params = nnx.split(nnx.eval_shape(make_layer))
    rng = np.random.default_rng(0)
    return graph, jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape), abstract_params)


def compute_derivatives(compute_loss, *arguments):
    """Returns the loss, its gradient, and its first and second derivatives along the arguments themselves."""

    @jax.jit
    def differentiate(arguments):
        gradient, hessian_product = jax.jvp(jax.grad(lambda point: compute_loss(*point)), (arguments,), (arguments,))
        return jax.jvp(compute_loss, arguments, arguments), gradient, hessian_product

    return differentiate(arguments)


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda left, right: np.testing.assert_allclose(left, right, atol=atol), actual, expected)


def apply_flax_layers(dense, features):
    for layer in dense.layers:
        features = jnp.tanh(layer(features))
    return features


@pytest.mark.parametrize("batch_shape", [(), (3,), (40,), (64,), (7, 19)])
def test_dense_matches_flax_in_both_differentiation_modes(batch_shape):
    graph, params = make_random_layer(lambda: Dense(5, (9, 6, 1), "tanh", nnx.Rngs(0)))
    inputs = np.random.default_rng(0).normal(size=(*batch_shape, 5))

    def differentiate(apply_layers):
        def compute_loss(params, inputs):
            return jnp.sin(apply_layers(nnx.merge(graph, params), inputs) * inputs[..., :1]).sum()

        return compute_derivatives(compute_loss, params, inputs)

    assert_trees_close(differentiate(Dense.__call__), differentiate(apply_flax_layers), atol=1e-12)


def test_dense_supports_jacfwd_and_hessian_in_features_first_layout():
    graph, params = make_random_layer(lambda: Dense(2, (3, 1), "tanh", nnx.Rngs(0)))
    inputs = np.random.default_rng(0).normal(size=(cpu_kernels.MIN_FEATURES_FIRST_ROWS, 2))

    def differentiate(apply_layers):
        def compute_loss(params):
            return apply_layers(nnx.merge(graph, params), inputs).sum()

        return jax.jit(lambda params: (jax.jacfwd(compute_loss)(params), jax.hessian(compute_loss)(params)))(params)

    assert_trees_close(differentiate(Dense.__call__), differentiate(apply_flax_layers), atol=1e-12)


def test_convolutions_by_patches_match_flax_in_both_differentiation_modes(monkeypatch):
    input_size = 27 * 30 * 2 + 3
    graph, params = make_random_layer(lambda: Convolutions(input_size, (27, 30, 2), nnx.Rngs(0)))
    inputs = np.random.default_rng(0).normal(size=(5, input_size))

    def differentiate(on_cpu):
        monkeypatch.setattr(cpu_kernels, "is_cpu_backend", lambda: on_cpu)
        return compute_derivatives(lambda params: jnp.sin(nnx.merge(graph, params)(inputs)).cumsum(-1).mean(), params)

    assert_trees_close(differentiate(on_cpu=True), differentiate(on_cpu=False), atol=1e-11)


@pytest.mark.parametrize(
    ("axis_order", "image_shape", "channel_axes"),
    [("fchw", (9, 14, 8), (0,)), ("fhwc", (3, 14, 8, 3), (0, 3)), ("fchw", (3, 3, 14, 8), (0, 1))],
)
def test_convolutions_read_any_channel_axes_as_the_same_image(axis_order, image_shape, channel_axes):
    frames = np.random.default_rng(0).normal(size=(2, 14, 8, 3, 3))  # batch, height, width, frame, color
    reordered = np.einsum(f"bhwfc->b{axis_order}", frames).reshape(2, *image_shape)

    def convolve(images, channel_axes):
        graph, params = make_random_layer(
            lambda: Convolutions(images[0].size, images.shape[1:], nnx.Rngs(0), channel_axes)
        )
        return jax.jit(lambda params, inputs: nnx.merge(graph, params)(inputs))(params, images.reshape(2, -1))

    np.testing.assert_array_equal(convolve(reordered, channel_axes), convolve(frames.reshape(2, 14, 8, 9), (2,)))
