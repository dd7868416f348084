"""List the best items for users, or sample slates to explore, from a run of --algo topk."""

import argparse
import sys
from pathlib import Path

from jaxpg.cli.commands import Parser, make_command
from jaxpg.config.setting import validate_value
from jaxpg.config.value_types import Assignments, Float, NonNegativeInt, PositiveInt
from jaxpg.errors import UserError


def _make_parser() -> Parser:
    parser = Parser("recommend", __doc__)
    parser.add_argument("run_directory", metavar="RUN", type=Path, help="the run directory")
    parser.add_argument("-k", "--k", default="10", help="items in each list; default: 10")
    parser.add_argument("--run", type=int, help="the run's index; default: the best on validation rows")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write a .csv, .tsv or .parquet file; default: print")
    parser.add_argument("--encoding", help="of the text files given below; default: UTF-8")
    parser.add_trust_code_flag()

    group = parser.add_argument_group("whom to recommend for")

    def add_list(flag: str, metavar: str, description: str) -> None:
        group.add_argument(flag, metavar=metavar, nargs="+", action="extend", help=description)

    add_list("--user", "ID", "users of the log, or a file of them; an unknown user gets the best items overall")
    group.add_argument("--all", action="store_true", help="every user of the log")
    add_list("--history", "ITEM", "the items of a user who is not in the log, oldest first")
    add_list("--rewards", "X", "one for each item of --history; default: the mean positive reward")
    add_list("--context", "COLUMN=VALUE", "that visit's context")
    group.add_argument("--requests", metavar="FILE", type=Path, help="a table with a user and context for each visit")

    group = parser.add_argument_group("business rules")
    add_list("--allow", "ITEM", "only these items, or a file of them, such as a stock table")
    group.add_argument("--allow-column", metavar="NAME", help="the id column of that table; default: detected by name")
    add_list("--deny", "ITEM", "never these items, or a file of them")
    group.add_argument("--deny-column", metavar="NAME", help="the id column of that table; default: detected by name")
    group.add_argument("--include-seen", action="store_true", default=None, help="also items in the user's history")
    group.add_argument("--exclude-purchased", action="store_true", help="no item that the user has purchased")
    group.add_argument("--purchase-reward", metavar="X", help="the lowest reward that is a purchase")

    group = parser.add_argument_group("exploration")
    group.add_argument("--sample", action="store_true", help="draw slates from the policy, and give each propensity")
    group.add_argument("--seed", metavar="S", help="for --sample; default: different on each call")
    return parser


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parsed = _make_parser().parse(arguments)
    if sum(map(bool, (parsed.user, parsed.all, parsed.requests, parsed.history or parsed.context))) != 1:
        raise UserError(
            "Say whom to recommend for, in one way: --user ID, --all, --requests FILE, or --history ITEM ... and "
            "--context."
        )
    dependencies = {"seed": "sample", "rewards": "history", "allow_column": "allow", "deny_column": "deny"}
    for name, required in dependencies.items():
        if getattr(parsed, name) is not None and not getattr(parsed, required):
            raise UserError(f"--{name.replace('_', '-')} applies only with --{required}.")
    value_types = {"k": PositiveInt, "seed": NonNegativeInt, "purchase_reward": Float, "context": Assignments}
    for name, value_type in value_types.items():
        if getattr(parsed, name) is not None:
            setattr(parsed, name, validate_value(name, value_type, getattr(parsed, name)))
    parsed.rewards = parsed.rewards and [validate_value("rewards", Float, reward) for reward in parsed.rewards]
    return parsed


@make_command
def main(arguments: list[str]) -> int:
    parsed = _parse_arguments(arguments)

    from jaxpg.cli.terminal import print_table
    from jaxpg.recommender.command import serve_from_arguments

    table = serve_from_arguments(parsed)
    if table is not None:
        print_table(table.columns, [[_make_printable(cell) for cell in row] for row in table.rows()], limit=len(table))
    return 0


def _make_printable(value: object) -> object:
    """An id may contain escape sequences, or characters that the terminal's encoding lacks."""
    if not isinstance(value, str):
        return value
    encoding = sys.stdout.encoding or "utf-8"
    return (value if value.isprintable() else repr(value)).encode(encoding, "backslashreplace").decode(encoding)


if __name__ == "__main__":
    sys.exit(main())
