"""Score a run's policies or a PyTorch weight file on new episodes, or a recommender on a log."""

import argparse
import contextlib
import sys
from pathlib import Path

from jaxpg.cli.commands import Parser, make_command
from jaxpg.cli.flags import add_setting_flags, get_given_settings, reject_flags
from jaxpg.cli.outputs import require_output_file
from jaxpg.config.schema import SETTINGS, Config
from jaxpg.errors import UserError
from jaxpg.storage.run_directory import format_strict_json, read_stored_config

CODE_SETTINGS = ("env", "network", "updater")
WEIGHT_FILE_SETTINGS = ("activation", "env_param", "max_episode_steps", "frame_stack", "action_repeat")
LOG_FORMAT_SETTINGS = tuple(
    name for name, setting in SETTINGS.items() if setting.section == SETTINGS["log"].section and name != "log"
)
EPISODE_FLAGS = ("episodes", "sampled", "run", "seed", "checkpoint", "gif")


def _make_parser() -> Parser:
    parser = Parser("evaluate", __doc__)
    parser.usage = "%(prog)s RUN [flags]"
    add = parser.add_argument
    add("source", metavar="RUN", type=Path, help="a run directory, or a file with a PyTorch state_dict")
    add("--episodes", metavar="N", help="per run; default: 100")
    add("--sampled", action="store_true", help="sample the actions, as in training; default: greedy actions")
    add("--run", metavar="I", type=int, help="only the run with this index")
    add("--seed", metavar="S", help="the seed of the episodes; default: 0")
    parser.add_checkpoint_flag()
    add("--json", action="store_true", help="print only JSON")
    add("--gif", metavar="FILE.gif", type=Path, help="also record one episode of the best run, or of --run")
    add("--env", help="a weight file's environment; for a run, module:name of the object that it was trained with")
    add("--network", metavar="MODULE:NAME", help="the network object that the run was trained with")
    add("--updater", metavar="MODULE:NAME", help="the updater object that the run was trained with")
    parser.add_trust_code_flag()
    add("--log", metavar="FILE", type=Path, help="score a recommender on this log instead of its held-out rows")
    add_setting_flags(parser, WEIGHT_FILE_SETTINGS, "for a weight file")
    add_setting_flags(parser, LOG_FORMAT_SETTINGS, "for --log")
    return parser


def _evaluate_recommender(parsed: argparse.Namespace) -> None:
    reject_flags(parsed, (*EPISODE_FLAGS, *CODE_SETTINGS), "a recommender, which is scored on the rows of a log")
    format_settings = Config(**get_given_settings(parsed, LOG_FORMAT_SETTINGS)).explicit_values

    from jaxpg.cli.terminal import print_tables
    from jaxpg.experiment.loading import load

    result = load(parsed.source, trust_code=parsed.trust_code)
    evaluation = (
        result.evaluate_log(parsed.log, **format_settings) if parsed.log else getattr(result, "evaluation", None)
    )
    if not evaluation:
        raise UserError(f"{parsed.source} has not finished training. Continue it with --resume {parsed.source}.")
    if parsed.json:
        print(format_strict_json(evaluation))
    else:
        print_tables(result.evaluation_tables(evaluation))


def _evaluate_policies(parsed: argparse.Namespace, weight_file_config: Config | None = None) -> None:
    reject_flags(parsed, ["log"], "a policy, which is scored on episodes")
    episode_count = SETTINGS["eval_episodes"].read("episodes", 100 if parsed.episodes is None else parsed.episodes)
    seed = SETTINGS["seed"].read("seed", parsed.seed or 0)
    if parsed.gif:
        require_output_file(parsed.gif, "evaluate", "--gif", [".gif"])

    from jaxpg.cli.scoring import EvaluationOptions, compute_scores, encode_scores, print_scores
    from jaxpg.experiment.loading import load
    from jaxpg.experiment.weight_file import load_weight_file

    options = EvaluationOptions(
        episode_count, not parsed.sampled, seed, parsed.checkpoint or "best", parsed.run, parsed.gif
    )
    # What an environment prints must not corrupt the JSON.
    with contextlib.redirect_stdout(sys.stderr if parsed.json else sys.stdout):
        if weight_file_config:
            scores = compute_scores(load_weight_file(weight_file_config), options, parsed.source)
        else:
            result = load(parsed.source, parsed.env, parsed.network, parsed.updater, parsed.trust_code)
            scores = compute_scores(result, options)
    if parsed.json:
        print(format_strict_json(encode_scores(scores)))
    else:
        print_scores(scores)


@make_command
def main(arguments: list[str]) -> int:
    parsed = _make_parser().parse(arguments)
    if not parsed.log:
        reject_flags(parsed, LOG_FORMAT_SETTINGS, "an evaluation without --log")
    if parsed.source.is_file():
        reject_flags(parsed, ("run", "checkpoint", "network", "updater"), "a weight file")
        if not parsed.env:
            raise UserError(f"{parsed.source} is a file. Give a run directory, or for PyTorch weights their --env.")
        settings = get_given_settings(parsed, ("env", *WEIGHT_FILE_SETTINGS))
        _evaluate_policies(parsed, Config(init_from=parsed.source, **settings))
        return 0
    algorithm = read_stored_config(parsed.source).algorithm
    reject_flags(parsed, WEIGHT_FILE_SETTINGS, "a run directory, which holds its own settings")
    if algorithm.batch == "log":
        _evaluate_recommender(parsed)
    else:
        _evaluate_policies(parsed)
    return 0


if __name__ == "__main__":
    sys.exit(main())
