"""Column roles: assigned by flag, else by a conventional name, else by position in a file without a header."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from jaxpg.errors import UserError, make_unknown_name_error

EVENT_ALIASES = (
    "event eventtype eventname behavior behaviour behaviortype interaction interactiontype actiontype action"
)
COLUMN_ALIASES = {
    "item": "item movie product article track song book isbn asin sku video game content news ad iid arm action",
    "user": "user uid customer visitor member client reviewer account username session",
    "time": "timestamp datetime eventtime eventtimestamp unixreviewtime unixtime createdat ts time date eventdate",
    "propensity": "propensity propensityscore pscore actionprob actionprobability loggingprob probability prob",
    "reward": f"reward rating bookrating star overall click clicked isclick score label weight {EVENT_ALIASES}",
}
"""Normalized names, in order of preference. Each also matches with one of its role's suffixes."""
ID_SUFFIXES = ("id", "", "s", "idx", "index", "key", "no", "code", "ms", "utc")
# `click_id` and `event_id` identify a row, so they are not rewards.
_VALUE_SUFFIXES = ("", "s")
_OUTCOME_ALIASES = "converted conversion purchased liked"
_EVENT_CODE_ALIASES = "eventtypeid eventcode actiontypeid behaviortypeid"
_RANK_ALIASES = "rank position slot"
_CONTEXT_NAME = re.compile(r"(user)?(context|ctx|feature)")
_TIME_NAME = re.compile(r"date|time|day|ts$|edat$|edon$")
_EVENT_TIME_NAME = re.compile(
    r"order|purchase|transaction|invoice|sale|review|rat(ed|ing)|click|view|visit|watch|play|event|interaction|served"
)
_ATTRIBUTE_TIME_NAME = re.compile(r"releas|publi|launch|birth|dob|signup|regist|join|expir|ship|deliver")
_DATE = r"^(\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4})"
_EPOCH = r"^\d{9,10}(\d{3}){0,3}([.,]\d+)?$"
_COMPACT_DATE = r"^(19|20)\d\d[01]\d[0-3]\d$"
_CLOCK = r"^\d\d?:\d\d"

type Sample = Mapping[str, pl.Series]
"""The first rows of each column of a table, by column name."""


@dataclass(frozen=True)
class LogFormat:
    """The settings for reading a log. A column is given by name, by 1-based index, or as `none`.

    Attributes:
        categorical_columns: Context and item feature columns whose numbers are category codes.
        event_rewards: The reward of each event name, as in `view=1`.
        time_format: A strftime pattern, for ambiguous dates such as 01/02/2024.
        encoding: The text encoding, if it is not UTF-8.
    """

    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    reward_column: str | None = None
    propensity_column: str | None = None
    context_columns: Sequence[str] | None = None
    categorical_columns: Sequence[str] = ()
    event_rewards: Sequence[str] = ()
    time_format: str | None = None
    decimal_mark: Literal["auto", "point", "comma"] = "auto"
    header: Literal["auto", "yes", "no"] = "auto"
    encoding: str | None = None

    @property
    def explicit_columns(self) -> dict[str, str]:
        """The value of each `--ROLE-column` flag that was given, by role."""
        return {role: name for role in COLUMN_ALIASES if (name := getattr(self, f"{role}_column")) is not None}


@dataclass(frozen=True)
class ColumnMapping:
    """How a log was read. `str()` gives the lines that training prints.

    Attributes:
        roles: The column name by role: a key of COLUMN_ALIASES, `clock` (the time of day) or `rank` (in a slate).
    """

    roles: dict[str, str]
    context: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        defaults = {
            "user": "none (a contextual bandit)",
            "item": "",
            "time": "none (file order)",
            "reward": "none (1 for every row)",
            "propensity": "none (estimated)",
        }
        descriptions = defaults | {role: repr(name) for role, name in self.roles.items()}
        descriptions |= {part: format_names(names) for part in ("context", "unused") if (names := getattr(self, part))}
        return "\n".join([*(f"{role:<11}{text}" for role, text in descriptions.items()), *self.notes])


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Return the first `limit` names, quoted, for a message."""
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(repr(name[:40]) for name in names[:limit]) + remainder


def normalize_name(name: str) -> str:
    """Return `userid` for each of `User ID`, `userId` and RecBole's `user_id:token`."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)(_seq)?$|\(.*\)$", "", name.strip().lower()))


def find_alias(aliases: str, names: Sequence[str], suffixes: Sequence[str] = ID_SUFFIXES) -> str | None:
    """Return the one of `names` that matches the earliest of the space-separated `aliases`, if any."""
    by_normalized_name = {normalize_name(name): name for name in reversed(names)}
    candidates = (stem + suffix for stem in aliases.split() for suffix in suffixes)
    return next((by_normalized_name[name] for name in candidates if name in by_normalized_name), None)


def find_column(reference: str, names: Sequence[str], flag: str) -> str:
    """Return the column that the value of `flag` refers to, by name or by 1-based index."""
    if reference in names:
        return reference
    if reference.isdecimal() and 1 <= int(reference) <= len(names):
        return names[int(reference) - 1]
    matches = [name for name in names if normalize_name(name) == normalize_name(reference)]
    if len(matches) != 1:
        raise make_unknown_name_error(flag, reference, names)
    return matches[0]


def is_recommendation_table(names: Sequence[str]) -> bool:
    """Return whether these are the columns that `jaxpg.recommend` writes, possibly with others joined to them."""
    return {"item", "rank"} <= set(names) and bool({"score", "propensity"} & set(names))


def map_columns(
    sample: Sample, has_header: bool, log_format: LogFormat, known_context: Sequence[str] = ()
) -> ColumnMapping:
    """Assign a role to each column.

    Args:
        sample: The first rows of the table.
        has_header: Whether the column names come from the file.
        log_format: The user's flags, which take precedence.
        known_context: Context columns of an earlier model, which count as context whatever their names.

    Raises:
        UserError: A role is missing or ambiguous. The message names the flag that resolves it.
    """
    names, explicit = list(sample), log_format.explicit_columns
    roles = {role: find_column(name, names, f"--{role}-column") for role, name in explicit.items() if name != "none"}
    context = [find_column(x, names, "--context-columns") for x in log_format.context_columns or () if x != "none"]
    assigned = [*roles.values(), *context]
    if repeated := [name for name in assigned if assigned.count(name) > 1]:
        raise UserError(f"The column {repeated[0]!r} is given for two roles. Give each flag its own column.")
    if log_format.context_columns is None:
        context = [
            name
            for name in names
            if name not in assigned and (name in known_context or _CONTEXT_NAME.match(normalize_name(name)))
        ]
    free = {name: cells for name, cells in sample.items() if name not in (*assigned, *context)}
    open_roles = [role for role in COLUMN_ALIASES if role not in explicit]
    if has_header:
        _assign_by_name(roles, free, open_roles, log_format, is_recommendation_table(names))
    else:
        roles |= _assign_by_position(free, open_roles)
    unused = [name for name in free if name not in roles.values()]
    if "item" not in roles:
        raise UserError(
            f"No item column among {format_names(names)}. Name it with --item-column (and the user's with "
            "--user-column), or pass --header no if the first row is data."
        )
    if "reward" in open_roles and "reward" not in roles and ("propensity" in roles or is_recommendation_table(names)):
        raise UserError(
            f"The log lists displayed items but has no reward column among {format_names(names)}. Join the rewards "
            "as a column named 'reward', or name theirs with --reward-column."
        )
    if "user" not in roles and "reward" not in roles and not context:
        raise UserError(
            f"No user, reward or context column among {format_names(names)}, so there is nothing to learn from. "
            "Name one with --user-column, --reward-column or --context-columns."
        )
    if log_format.event_rewards and "reward" not in roles:
        raise UserError(f"--event-rewards needs event names. Select one of {format_names(names)}: --reward-column.")
    return ColumnMapping(roles, tuple(context), tuple(unused))


def _assign_by_name(
    roles: dict[str, str], free: Sample, open_roles: Sequence[str], log_format: LogFormat, is_served: bool
) -> None:
    def get_remaining() -> dict[str, pl.Series]:
        return {name: cells for name, cells in free.items() if name not in roles.values()}

    for role in open_roles:
        remaining = get_remaining()
        if role == "time":
            name = _find_time_column(remaining)
        elif role == "reward":
            # In jaxpg's own output, `score` is the policy's log-probability.
            candidates = {name: cells for name, cells in remaining.items() if not (is_served and name == "score")}
            name = _find_reward_column(candidates, bool(log_format.event_rewards), "propensity" in roles)
        else:
            name = find_alias(COLUMN_ALIASES[role], list(remaining))
        if name is not None:
            if len(matches := [other for other in remaining if normalize_name(other) == normalize_name(name)]) > 1:
                raise UserError(f"Any of {format_names(matches)} could be the {role}. Select one with --{role}-column.")
            roles[role] = name
    if roles.get("time") in free and _matches(free[roles["time"]], _DATE + "( 00:00:00[.0]*)?$"):
        clocks = [name for name, cells in get_remaining().items() if _matches(cells, _CLOCK)]
        if clock := find_alias("time clock timeofday hour " + normalize_name(roles["time"])[:-4] + "time", clocks):
            roles["clock"] = clock
    if "propensity" in roles and (rank := find_alias(_RANK_ALIASES, list(get_remaining()), _VALUE_SUFFIXES)):
        roles["rank"] = rank


def _matches(cells: pl.Series, pattern: str) -> bool:
    """Return whether most non-empty cells match. The parser later names any cell that does not."""
    if cells.dtype.is_nested():
        return False
    text = cells.cast(pl.String).str.strip_chars().replace("", None).drop_nulls()
    return text.str.contains(pattern).sum() > len(text) / 2


def _find_time_column(free: Sample) -> str | None:
    """A column named `time` may hold a duration or a time of day, so one that holds timestamps takes precedence."""
    timestamps = [
        name
        for name, cells in free.items()
        if not _ATTRIBUTE_TIME_NAME.search(normalize_name(name))
        and (
            _matches(cells, _DATE)
            or (_TIME_NAME.search(normalize_name(name)) and _matches(cells, f"{_EPOCH}|{_COMPACT_DATE}"))
        )
    ]
    if name := find_alias(COLUMN_ALIASES["time"] + " day", timestamps):
        return name
    event_times = [name for name in timestamps if _EVENT_TIME_NAME.search(normalize_name(name))]
    if len(event_times) == 1:
        return event_times[0]
    if timestamps:
        raise UserError(
            f"The log has dates in {format_names(timestamps)}. Name the column that holds the time of each row with "
            "--time-column, or pass --time-column none."
        )
    return find_alias(COLUMN_ALIASES["time"], list(free))


def _find_reward_column(free: Sample, has_event_rewards: bool, has_propensities: bool) -> str | None:
    names = list(free)
    event = find_alias(f"{EVENT_ALIASES} {_EVENT_CODE_ALIASES}", names, (*_VALUE_SUFFIXES, "code"))
    if has_event_rewards and (name := event or find_alias("type", names)):
        return name
    aliases = COLUMN_ALIASES["reward"] + (f" {_OUTCOME_ALIASES}" if has_propensities else "")
    name = find_alias(aliases, names, _VALUE_SUFFIXES) or event
    if name is None or has_event_rewards:
        return name
    if event and name == find_alias("weight", names, _VALUE_SUFFIXES):
        raise UserError(
            f"Either {name!r} or {event!r} could be the reward. Pass --reward-column {name}, or give each event a "
            "reward, as in --event-rewards view=1 purchase=5."
        )
    if name == event and _matches(free[name], r"^[-+]?\d+(\.0)?$"):
        raise UserError(
            f"{name!r} holds event codes. Give each code a reward, as in --event-rewards 0=1 2=5, or pass "
            f"--reward-column {name} if the numbers are the rewards."
        )
    return name


def _assign_by_position(free: Sample, open_roles: Sequence[str]) -> dict[str, str]:
    """Without a header the columns are user, item, and then a reward and a time in either order."""
    id_roles = [role for role in ("user", "item") if role in open_roles]
    ids, others = list(free)[: len(id_roles)], list(free)[len(id_roles) :]
    timestamps = [name for name, cells in free.items() if _matches(cells, f"{_EPOCH}|{_DATE}")]
    candidates = {
        "time": [name for name in others if name in timestamps],
        "reward": [name for name in others if name not in timestamps],
    }
    candidates = {role: names for role, names in candidates.items() if names and role in open_roles}
    has_time_among_ids = "time" in open_roles and "time" not in candidates and any(x in timestamps for x in ids)
    if len(ids) < len(id_roles) or has_time_among_ids or any(len(names) > 1 for names in candidates.values()):
        raise UserError(
            "The log has no header and its columns are not clearly user, item, reward, time. Give their 1-based "
            "indices, or none, as in: --user-column 2 --item-column 1 --reward-column 3 --time-column none."
        )
    return dict(zip(id_roles, ids, strict=True)) | {role: names[0] for role, names in candidates.items()}
