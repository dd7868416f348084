"""Type aliases shared by every layer. They are evaluated lazily, so importing this module imports no JAX."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jax
    import numpy as np

type PyTree = Any
"""A nested container of arrays. Python's type system cannot express its structure."""

type Params = PyTree
"""The trainable parameters of a network, as nested dicts of arrays."""

type HiddenState = PyTree
"""A recurrent network's state, with the batch as the first axis of every leaf; None for feedforward networks."""

type Metrics = dict[str, jax.Array]
"""Scalar metrics by name."""

type PRNGKey = jax.Array
"""A key from `jax.random.key`."""

type Scalar = float | jax.Array
"""A Python number or an array of shape (), which may be traced."""

type Columns = dict[str, np.ndarray]
"""A table as equally long NumPy columns by name."""
