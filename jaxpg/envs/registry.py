"""Resolution of a name, a factory or an object to an `Environment`.

A suite is one module in `adapters/`, with the functions of `SuiteModule`, and one entry in `SUITES`.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, cast

from jaxpg.envs.action_repeat import ActionRepeat
from jaxpg.envs.frame_stack import FrameStack
from jaxpg.envs.protocol import AdapterOptions, Environment
from jaxpg.envs.validation import wrap_environment_errors
from jaxpg.errors import UserError, make_unknown_name_error
from jaxpg.imports import defer_imports, import_reference


class EnvironmentSource(NamedTuple):
    """One of a suite's own environment objects, and how to get more of them."""

    instance: object
    factory: Callable[[], object] | None
    """The function that returned `instance`; None if the user passed `instance` itself."""
    params: Mapping[str, object]
    """The environment parameters that the factory did not take."""
    factory_parameter_names: tuple[str, ...] = ()

    def reject_unknown_params(self, *known_names: str) -> None:
        """Raise a `UserError` for an entry of `params` that is not in `known_names`."""
        for name in sorted(self.params.keys() - known_names):
            raise make_unknown_name_error("environment parameter", name, [*known_names, *self.factory_parameter_names])


class SuiteModule(Protocol):
    """The functions of a module in `adapters/`."""

    def get_factory(self, name: str) -> Callable[..., object]:
        """Return the function that builds the suite's environment `name` from keyword parameters."""

    def make_adapter(self, source: EnvironmentSource, options: AdapterOptions, check: bool) -> Environment:
        """Adapt `source`, and with `check` validate its behavior. No simulator stays open."""


class Suite(NamedTuple):
    """A family of environments. Its module is imported on first use."""

    module_name: str
    accepts: Callable[[object], bool]
    """Recognizes the suite's objects without importing the suite."""
    description: str
    extra: str | None = None
    """The extra of jaxpg that installs the suite."""
    package_name: str = ""
    """The package whose absence means that `extra` is not installed."""


def _inherits_from(instance: object, module_prefix: str) -> bool:
    return any(base.__module__.startswith(module_prefix) for base in type(instance).__mro__)


def _unpack_pair(instance: object) -> object:
    return instance[0] if isinstance(instance, tuple) and len(instance) == 2 else instance


def _is_gymnax(instance: object) -> bool:
    env = _unpack_pair(instance)
    return _inherits_from(env, "gymnax.wrappers") or hasattr(env, "default_params")


def _is_playground(instance: object) -> bool:
    env = _unpack_pair(instance)
    # Playground's environments may be inside Brax's wrappers.
    return _inherits_from(env.unwrapped if _inherits_from(env, "brax.") else env, "mujoco_playground.")  # type: ignore[attr-defined]


SUITES = {
    "atari": Suite(
        "jaxpg.envs.adapters.atari",
        partial(_inherits_from, module_prefix="ale_py.vector_env"),
        "an AtariVectorEnv",
        "atari",
        "ale_py",
    ),
    "gymnasium": Suite(
        "jaxpg.envs.adapters.gymnasium",
        lambda instance: _inherits_from(instance, "gymnasium.core") or _inherits_from(instance, "gymnasium.vector"),
        "a gymnasium.Env or VectorEnv",
    ),
    "playground": Suite(
        "jaxpg.envs.adapters.playground", _is_playground, "a Playground MjxEnv", "playground", "mujoco_playground"
    ),
    "brax": Suite(
        "jaxpg.envs.adapters.brax",
        partial(_inherits_from, module_prefix="brax.envs.base"),
        "a Brax Env",
        "brax",
        "brax",
    ),
    "jumanji": Suite(
        "jaxpg.envs.adapters.jumanji",
        partial(_inherits_from, module_prefix="jumanji.env"),
        "a Jumanji Environment",
        "jumanji",
        "jumanji",
    ),
    "": Suite("jaxpg.envs.adapters.gymnax", _is_gymnax, "a gymnax Environment or wrapper"),
}
"""The suites by prefix. A prefix takes precedence over a module of that name; the empty one serves bare names."""


def make_environment(
    source: object,
    params: Mapping[str, object] | None = None,
    critic_keys: Sequence[str] = (),
    time_limit: int = 0,
    finite_horizon: bool = False,
    check: bool = True,
    *,
    frame_stack: int = 1,
    action_repeat: int = 1,
    allows_bytes: bool = False,
    num_workers: int | None = None,
    worker_timeout: float = 60.0,
) -> Environment:
    """Build the adapter of an environment.

    Args:
        source: A built-in name, "prefix:name", "module:factory", a factory, or an environment object.
        params: Keyword arguments for the factory. Those that it does not take set a gymnax environment's parameters.
        critic_keys: The observation keys that only the critic receives.
        time_limit: Truncates episodes before the environment's own limit; 0 does not.
        finite_horizon: Reports a truncation as a termination too.
        check: Steps an environment that is not built in, and rejects one that would train or evaluate incorrectly.
        frame_stack: The number of latest observations that form one; see `FrameStack`.
        action_repeat: The number of times that one step applies its action; see `ActionRepeat`.
        allows_bytes: See `AdapterOptions`.
        num_workers: See `AdapterOptions`.
        worker_timeout: See `AdapterOptions`.

    Returns:
        An adapter with no simulator open.

    Raises:
        UserError: The source or a parameter is unknown, or the environment fails a check.
    """
    # Anyone can register a Gymnasium id. The other suites' names are not checked, which saves a compilation.
    is_built_in = isinstance(source, str) and _split_prefix(source)[0] not in (None, SUITES["gymnasium"])
    resolved = _instantiate(_resolve_name(source) if isinstance(source, str) else source, params or {})
    suite = _find_suite(resolved.instance)
    if suite is None:
        if resolved.factory and callable(close := getattr(resolved.instance, "close", None)):
            close()
        descriptions = ", or ".join(suite.description for suite in SUITES.values())
        raise UserError(f"The environment is a {type(resolved.instance).__name__}. It must be {descriptions}.")
    options = AdapterOptions(tuple(critic_keys), time_limit, finite_horizon, allows_bytes, num_workers, worker_timeout)
    env = _import_suite(suite).make_adapter(resolved, options, check and not is_built_in)
    env = ActionRepeat(env, action_repeat) if action_repeat > 1 else env
    return FrameStack(env, frame_stack) if frame_stack > 1 else env


def get_module_name(source: object) -> str | None:
    """Return the module that `make_environment` imports because `source` names it, or None if there is none."""
    if not isinstance(source, str):
        return None
    _, name = _split_prefix(source)
    return name.partition(":")[0] if ":" in name else None


def _split_prefix(source: str) -> tuple[Suite | None, str]:
    """Return the suite that `source` names and the name within it, or None and a "module:name" reference."""
    prefix, separator, name = source.partition(":")
    if not separator:
        return SUITES[""], source
    return (SUITES[prefix], name) if prefix and prefix in SUITES else (None, source)


def _resolve_name(source: str) -> object:
    suite, name = _split_prefix(source)
    return _import_suite(suite).get_factory(name) if suite else import_reference(name)


def _import_suite(suite: Suite) -> SuiteModule:
    if suite.extra and importlib.util.find_spec(suite.package_name) is None:
        raise UserError(
            f"This environment needs the package {suite.package_name}. Install the extra: pip install"
            f" '.[{suite.extra}]' in jaxpg's source directory."
        )
    # gymnax imports these for one environment's rendering code, which takes over a second.
    with defer_imports("seaborn", "matplotlib.pyplot"):
        return cast(SuiteModule, importlib.import_module(suite.module_name))


def _find_suite(instance: object) -> Suite | None:
    if isinstance(instance, type):
        return None
    with wrap_environment_errors("default_params"):
        return next((suite for suite in SUITES.values() if suite.accepts(instance)), None)


def _instantiate(source: object, params: Mapping[str, object]) -> EnvironmentSource:
    """Call `source`, if it is a factory, with the `params` that its signature takes."""
    if not callable(source) or _find_suite(source):
        return EnvironmentSource(source, None, params)
    with wrap_environment_errors("factory"):
        parameters = inspect.signature(source).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: value for name, value in params.items() if takes_any or name in parameters}
        remaining = {name: value for name, value in params.items() if name not in arguments}
        factory = partial(source, **arguments)
        return EnvironmentSource(factory(), factory, remaining, tuple(parameters))
