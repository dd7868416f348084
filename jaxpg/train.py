"""Train policies. With no arguments: PPO on CartPole.

A flag overrides the config file, which overrides the preset for the algorithm and environment.
"""

import argparse
import os
import sys
from pathlib import Path

from jaxpg.cli.commands import Parser, make_command
from jaxpg.cli.flags import add_setting_flags, get_given_settings
from jaxpg.config.files import read_config
from jaxpg.config.references import require_trusted_code
from jaxpg.config.schema import Config
from jaxpg.storage.run_directory import CHECKPOINTS, CONFIG, EVENTS, METRICS, SUMMARY, make_run_directory_name

EXIT_ALL_DIVERGED = 1


def _make_parser() -> Parser:
    parser = Parser("train", __doc__)
    parser.usage = "%(prog)s [--algo ALGO] [--env ENV] [flags]"
    parser.add_argument("--config", metavar="FILE.toml", type=Path, help="settings, such as a run's own config.toml")
    parser.add_argument("--resume", metavar="DIR", type=Path, help="continue this run; --steps extends its budget")
    parser.add_trust_code_flag()
    add_setting_flags(parser)
    return parser


def _is_stored_config(path: Path) -> bool:
    """Whether `path` is the config.toml of a run directory, or a link to one."""
    return any(
        location.name.lower() == CONFIG and os.path.lexists(location.with_name(name))
        for location in (path, path.resolve())
        for name in (CHECKPOINTS, METRICS, SUMMARY, EVENTS)
    )


def _make_config(parsed: argparse.Namespace) -> Config:
    settings = get_given_settings(parsed)
    if not parsed.config:
        return Config(**settings)
    file_config = read_config(parsed.config)
    if _is_stored_config(parsed.config):
        require_trusted_code(file_config, settings, parsed.trust_code, parsed.config)
    return file_config.replace(**settings)


@make_command
def main(arguments: list[str]) -> int:
    parsed = _make_parser().parse(arguments)
    config = _make_config(parsed)

    from jaxpg.experiment.fitting import fit, resume

    if parsed.resume:
        result = resume(parsed.resume, progress=True, trust_code=parsed.trust_code, **config.explicit_values)
    else:
        result = fit(config if config.out else config.replace(out=make_run_directory_name(config)), progress=True)
    if result.is_main_process:
        from jaxpg.cli.terminal import print_training_summary

        print_training_summary(result)
    return EXIT_ALL_DIVERGED if all(run["status"] == "diverged" for run in result.runs) else 0


if __name__ == "__main__":
    sys.exit(main())
