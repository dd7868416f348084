"""The recommender's whole loop on the simulated shop: train, serve with exploration, log the clicks, retrain.

python examples/recommender_loop.py runs/loop
"""

import sys
from pathlib import Path

import jaxpg
from jaxpg.recommender.data.simulator import Simulator

SLATE_SIZE = 10


def run_loop(
    output_directory: str | Path, round_count: int = 3, row_count: int = 5000, seed: int = 0, **settings: object
) -> list[float]:
    """Return the true clicks per displayed item of the top 10, at first and after each round of `row_count` rows."""
    shop = Simulator.create()
    log, earlier_run, values = shop.sample_log(row_count, seed), "", []
    for index in range(round_count + 1):
        run_directory = Path(output_directory, f"round-{index}")
        config = jaxpg.Config(algo="topk", log=log, init_from=earlier_run, out=run_directory, seed=seed, **settings)
        result = jaxpg.fit(config)
        values.append(shop.compute_served_value(result.recommend(requests=shop.list_segments(), k=SLATE_SIZE)))

        round_seed = 1000 * seed + index
        visits = shop.sample_visits(row_count // SLATE_SIZE, round_seed)
        slates = result.recommend(requests=visits, k=SLATE_SIZE, sample=True, seed=round_seed)
        log, earlier_run = shop.sample_clicks(slates, round_seed), str(run_directory)
    return values


if __name__ == "__main__":
    print(f"logging policy: {Simulator.create().logging_value:.3f}")
    for index, value in enumerate(run_loop(sys.argv[1] if len(sys.argv) > 1 else "runs/loop")):
        print(f"round {index}: {value:.3f}")
