"""Many runs of one algorithm, compiled once and trained slice by slice."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from jaxpg.maths.counters import UInt64
from jaxpg.parallel.collectives import gather_to_host
from jaxpg.parallel.compiling import Compiler
from jaxpg.parallel.sharding import ShardingPlan
from jaxpg.training.loop import ChunkLimits, ChunkMetrics, train_chunk
from jaxpg.training.state import TrainState
from jaxpg.training.step import Algorithm
from jaxpg.types import PyTree


class RunSpec(NamedTuple):
    """What distinguishes the runs of a population. Each array has one entry for each run."""

    run_index: np.ndarray
    seed: np.ndarray
    hyperparameters: dict[str, np.ndarray]


class PopulationPrograms(NamedTuple):
    """The programs for one slice of runs. They serve any runs with the same hyperparameter names."""

    plan: ShardingPlan
    abstract_state: TrainState
    """The shapes of a slice's state in its stored form."""
    from_stored_form: Callable[[RunSpec, TrainState], TrainState]
    traced_train_chunk: Traced
    init_state: Future[Compiled]
    train_chunk: Future[Compiled]


def make_chunk_limits(logged_position: int, target_position: int, budget: int, max_update_count: int) -> ChunkLimits:
    return ChunkLimits(
        UInt64.from_int(logged_position),
        UInt64.from_int(target_position),
        np.float32(budget),
        np.int32(max_update_count),
    )


def compile_population(
    make_algorithm: Callable[[PyTree], Algorithm], runs: RunSpec, plan: ShardingPlan, shared: PyTree, compiler: Compiler
) -> PopulationPrograms:
    """Trace a population's programs and start compiling them.

    Between calls a state has its stored form: typed PRNG keys in it are plain integers, and the root key and the
    hyperparameters are left out, since `runs` determines them.

    Args:
        make_algorithm: Builds the algorithm from `shared`. It is called while tracing.
        runs: The runs, of which only shapes and names matter here.
        plan: The devices and the size of a slice.
        shared: Arrays that all runs read, such as a log.
        compiler: Compiles in the background.
    """
    typed_state: PyTree = None

    def to_stored_form(state: TrainState) -> TrainState:
        state = state._replace(key=None, hyperparameters={})  # type: ignore[arg-type]
        return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)

    def init_run(run: RunSpec, shared: PyTree) -> TrainState:
        nonlocal typed_state
        state = make_algorithm(shared).init_state(jax.random.key(run.seed), run.hyperparameters)  # type: ignore[arg-type]
        typed_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        return to_stored_form(state)

    def from_stored_form(run: RunSpec, state: TrainState) -> TrainState:
        state = jax.tree.map(
            lambda x, typed: jax.random.wrap_key_data(x, dtype=typed.dtype) if _is_key(typed) else x,
            state,
            typed_state._replace(key=None, hyperparameters={}),
        )
        return state._replace(key=jax.random.key(run.seed), hyperparameters=run.hyperparameters)

    def train_run(per_run: tuple[RunSpec, TrainState], common: PyTree) -> tuple[TrainState, ChunkMetrics]:
        shared, limits = common
        state, metrics = train_chunk(make_algorithm(shared), from_stored_form(*per_run), limits)
        return to_stored_form(state), metrics

    abstract_runs = plan.get_abstract_slice(runs)
    # A vmapped QR decomposition, as in orthogonal initializers, waits for CPU threads that may all be waiting too.
    traced_init = plan.jit_over_runs(init_run, sequential_on_cpu=True).trace(abstract_runs, shared)
    init_job = compiler.compile(traced_init)
    arguments = (abstract_runs, traced_init.out_info), (shared, make_chunk_limits(0, 0, 1, 1))
    traced_train = plan.jit_over_runs(train_run).trace(*arguments)
    train_job = compiler.compile(traced_train)
    return PopulationPrograms(plan, traced_init.out_info, from_stored_form, traced_train, init_job, train_job)


class Population:
    """The states of many runs, and the calls that advance them. Nothing here compiles."""

    def __init__(self, programs: PopulationPrograms, runs: RunSpec, shared: PyTree = None) -> None:
        self.programs, self.runs, self.plan, self.run_count = programs, runs, programs.plan, len(runs.seed)
        self._shared = self.plan.put_replicated(shared)
        self._run_slices = [self.plan.put_slice(part) for part in self.plan.split_runs(runs, self.run_count)]
        self._state_slices: list[TrainState] = []

    def init_states(self) -> None:
        init_state = self.programs.init_state.result()
        self._state_slices = [self._offload_to_host(init_state(runs, self._shared)) for runs in self._run_slices]

    def set_states(self, states: TrainState) -> None:
        """Continue from NumPy arrays whose first axis is the runs."""
        self._state_slices = self.plan.split_runs(states, self.run_count)

    def get_states(self, select: Callable[[TrainState], PyTree] = lambda state: state) -> PyTree:
        """Return every run's state, or the part that `select` picks, as NumPy arrays whatever the sharding."""
        return self.plan.join_runs([select(state) for state in self._state_slices], self.run_count)

    def train_chunk(
        self, limits: ChunkLimits, validate: Callable[[ChunkMetrics], None] = lambda metrics: None
    ) -> ChunkMetrics:
        """Train every run up to `limits`. If that or `validate` raises, all states stay as they were."""
        train_slice, next_states, slice_metrics = self.programs.train_chunk.result(), [], []
        for runs, state in zip(self._run_slices, self._state_slices, strict=True):
            state = self.plan.put_slice(state) if isinstance(state.update_count, np.ndarray) else state
            state, metrics = train_slice((runs, state), (self._shared, limits))
            next_states.append(self._offload_to_host(state))
            slice_metrics.append(metrics)
        metrics = self.plan.join_runs(slice_metrics, self.run_count)
        validate(metrics)
        self._state_slices = next_states
        return metrics

    def _offload_to_host(self, state: TrainState) -> TrainState:
        """A population that does not fit an accelerator at once keeps its slices in the host's memory."""
        return gather_to_host(state) if len(self._run_slices) > 1 and self.plan.platform != "cpu" else state


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
