"""PPO's steps a second on Gymnasium's MuJoCo tasks at equal work, beside SBX and Stable-Baselines3."""

from benchmarks import harness
from benchmarks.throughput import summarize_samples
from benchmarks.workloads import Workload

TASKS = ("HalfCheetah-v5", "Walker2d-v5", "Ant-v5")
PEERS = {"sbx": "with_sbx", "sb3": "with_sb3", "in-process": "with_jaxpg_workers:prepare_in_process"}
# The batch and network sizes of the continuous-control preset.
WORKLOAD = Workload(num_envs=8, rollout_steps=256, epochs=10, minibatches=16, hidden=(128, 128), lr=3e-4)
# A peer's rate is timed without its start-up, so fewer updates give it. jaxpg's includes starting its workers.
PEER_STEP_FRACTIONS = {"sbx": 1 / 4, "sb3": 1 / 16, "in-process": 1}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS, help="Gymnasium ids")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=["sbx", "sb3"])
    parser.add_argument("--updates", type=int, default=32, help="jaxpg's, of 2,048 steps each")
    arguments = parser.parse_args()
    step_count = arguments.updates * WORKLOAD.num_envs * WORKLOAD.rollout_steps
    results = {}
    harness.print_table(("task", "library", "steps/s", "jaxpg's ratio (range)"), [])
    for task in arguments.tasks:
        workload = WORKLOAD._replace(env=f"gymnasium:{task}", steps=step_count)
        contenders = {"jaxpg": ("with_jaxpg_workers", workload)}
        for peer in arguments.peers:
            contenders[peer] = (PEERS[peer], workload.limit_steps(round(step_count * PEER_STEP_FRACTIONS[peer])))
        results[task] = summarize_samples(harness.sample_in_turn(contenders, arguments.repeats))
        harness.print_rows(
            [
                (task, name, f"{x['steps_per_second']:,.0f}", "" if name == "jaxpg" else x["jaxpg_ratio"])
                for name, x in results[task].items()
            ]
        )
    harness.save_results(arguments.out, "mujoco", results)


if __name__ == "__main__":
    main()
