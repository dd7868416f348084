"""Ahead-of-time compilation, in the background so that Python can trace the next function meanwhile."""

from concurrent.futures import Future, ThreadPoolExecutor

from jax.stages import Compiled, Traced


def get_compiler_options(platform: str, deterministic: bool) -> dict[str, int | bool]:
    """Return XLA's options for a platform. With `deterministic`, a GPU gives the same bits on every launch."""
    if platform == "cpu":
        return {"xla_cpu_prefer_vector_width": 512}
    return {"xla_gpu_deterministic_ops": True} if deterministic and platform == "gpu" else {}


class Compiler(ThreadPoolExecutor):
    """A context manager whose exit waits for every compilation."""

    def __init__(self, platform: str, deterministic: bool = False) -> None:
        super().__init__(thread_name_prefix="jaxpg-compile")
        self._options = get_compiler_options(platform, deterministic)

    def compile(self, traced: Traced) -> Future[Compiled]:
        """Lower in this thread, whose JAX settings apply, and compile in another."""
        return self.submit(traced.lower().compile, self._options)
