"""The returns that the presets reach, on seeds that they were not tuned on (tuning used 1000 and up)."""

import argparse
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import jaxpg
from benchmarks import harness


class Case(NamedTuple):
    env: str
    seeds: int = 8
    algo: str = "ppo"


class CaseResult(NamedTuple):
    steps: int
    first_return: float
    """The first training return that was logged."""
    scores: dict[str, list[float]]
    """Each seed's value of every key in `Result.scores`."""


CLASSIC_ENVS = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0")
CASES = {
    "classic": [Case(env) for env in CLASSIC_ENVS],
    "episodic": [Case("CartPole-v1", algo=algo) for algo in ("reinforce", "baseline", "uaas")],
    "blackjack": [Case("Blackjack-v1", algo=algo) for algo in ("ppo", "reinforce", "baseline", "uaas")],
    "breakout": [Case("Breakout-MinAtar", seeds=3)],
    "asterix": [Case("Asterix-MinAtar", seeds=3)],
    "freeway": [Case("Freeway-MinAtar", seeds=3)],
    "space-invaders": [Case("SpaceInvaders-MinAtar", seeds=3)],
    "lunar-lander": [Case("gymnasium:LunarLander-v3", seeds=3)],
    "lunar-lander-reinforce": [Case("gymnasium:LunarLander-v3", seeds=3, algo="reinforce")],
}
HEADER = ("environment", "algorithm", "steps", "seeds", "greedy: median (range)", "sampled", "best weights, greedy")


def train_case(case: Case, first_seed: int) -> CaseResult:
    result = jaxpg.fit(jaxpg.Config(env=case.env, algo=case.algo, seed=first_seed, seeds=case.seeds))
    scores = {name: [run[name] for run in result.runs] for name in result.scores}
    first_return = next(value for value in result.metrics["return"].tolist() if not math.isnan(value))
    return CaseResult(result.config.steps, first_return, scores)


def format_row(case: Case, result: CaseResult) -> tuple[object, ...]:
    """Return the cells under `HEADER`."""
    last, best = (
        "{:.4g} ({:.4g} to {:.4g})".format(*harness.MedianRange.from_values(result.scores[name]))
        for name in ("eval_return", "best_eval_return")
    )
    sampled = statistics.median(result.scores["sampled_return"])
    return case.env, case.algo, f"{result.steps:,}", case.seeds, last, f"{sampled:.4g}", best


def train_on_every_env() -> None:
    """Train PPO for 8,192 steps on each built-in environment."""
    import gymnax

    rows = []
    for env in (*(name for name in gymnax.registered_envs if "MNIST" not in name), "Blackjack-v1"):
        (run,) = jaxpg.fit(jaxpg.Config(env=env, steps=8192, eval_episodes=4)).runs
        rows.append((env, run["status"], run["eval_return"]))
    harness.print_table(("environment", "status", "return"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-env", action="store_true", help=train_on_every_env.__doc__)
    parser.add_argument("--out", type=Path, default=harness.RESULTS_DIRECTORY)
    arguments = parser.parse_args()
    if arguments.every_env:
        return train_on_every_env()
    harness.print_table(HEADER, [])
    for name in arguments.cases:
        results = {case: train_case(case, arguments.seed) for case in CASES[name]}
        harness.print_rows([format_row(case, result) for case, result in results.items()])
        records = [case._asdict() | result._asdict() for case, result in results.items()]
        harness.save_results(arguments.out, f"learning-{name}", records)


if __name__ == "__main__":
    main()
