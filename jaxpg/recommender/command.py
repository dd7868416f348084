"""The work of `python -m jaxpg.recommend`, after its arguments are parsed."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import polars as pl

from jaxpg.errors import UserError
from jaxpg.experiment.loading import load
from jaxpg.parallel.compile_cache import use_compile_cache
from jaxpg.recommender.data.id_lists import DELIMITED_SUFFIXES, TABLE_SUFFIXES, IdRole, read_id_list
from jaxpg.recommender.data.interactions import UNKNOWN, find_codes
from jaxpg.recommender.data.values import format_ids
from jaxpg.recommender.pipeline.result import RecommenderResult
from jaxpg.recommender.serving.output import require_output_path, write_recommendations
from jaxpg.recommender.serving.recommender import ServingOptions
from jaxpg.recommender.serving.requests import make_requests

_FILE_SUFFIXES = (".txt", *DELIMITED_SUFFIXES, *TABLE_SUFFIXES)


def serve_from_arguments(parsed: Namespace) -> pl.DataFrame | None:
    """Write the recommendations to `parsed.out`, or return them if there is none."""
    result = load(parsed.run_directory, trust_code=parsed.trust_code)
    if not isinstance(result, RecommenderResult):
        return result.recommend()  # raises the error for a run of another algorithm
    recommender = result.get_recommender(parsed.run)
    vocabulary = recommender.interactions.vocabulary
    if parsed.out:
        _require_not_input(parsed)
        require_output_path(parsed.out, [*vocabulary.numbers, *vocabulary.categories])
    if not result.evaluation:
        _print_note("training has not finished, so this is the newest complete model.")
    users = _resolve_ids(parsed, "user", "user", vocabulary.users)
    allow, deny = (_resolve_ids(parsed, name, "item", vocabulary.items) for name in ("allow", "deny"))
    if deny is not None and len(deny) and (find_codes(deny, vocabulary.items) == UNKNOWN).all():
        _print_note("no item on the deny-list is in the catalogue.")
    requests = make_requests(
        recommender.interactions,
        users,
        parsed.history,
        parsed.rewards,
        parsed.context,
        parsed.requests,
        parsed.encoding,
    )
    if fallback_count := int((~requests.uses_policy).sum()):
        _print_note(f"{fallback_count:,} of these users are not in the log, and get the best items overall.")
    options = ServingOptions(
        parsed.k,
        parsed.include_seen,
        allow,
        deny,
        parsed.exclude_purchased,
        parsed.purchase_reward,
        parsed.sample,
        parsed.seed,
    )
    with use_compile_cache():
        if not parsed.out:
            return recommender.recommend(requests, options)
        row_count = write_recommendations(recommender.iterate_tables(requests, options), parsed.out, fallback_count > 0)
    print(f"Wrote {row_count:,} recommendations to {parsed.out}.")
    return None


def _resolve_ids(parsed: Namespace, name: str, role: IdRole, known_ids: pl.Series | None) -> pl.Series | None:
    """Return the ids that the flag `--name` gives. A value that is not a known id may be a file of ids."""
    if getattr(parsed, name) is None:
        return None
    arguments, column, parts = format_ids(getattr(parsed, name)), getattr(parsed, f"{name}_column", None), []
    for argument, code in zip(arguments, find_codes(arguments, known_ids), strict=True):
        path = Path(argument).expanduser() if argument.startswith("~/") else Path(argument)
        if code == UNKNOWN and (os.path.isfile(path) or column or path.suffix.lower() in _FILE_SUFFIXES):
            ids, note = read_id_list(path, role, f"--{name}", column, parsed.encoding, in_stock=name == "allow")
            parts.append(ids)
            if note:
                _print_note(note)
        else:
            parts.append(pl.Series([argument]))
    return pl.concat(parts)


def _require_not_input(parsed: Namespace) -> None:
    """Earlier output may be replaced, but not while it is an input."""
    inputs = [*(parsed.user or ()), *(parsed.allow or ()), *(parsed.deny or ()), *filter(None, [parsed.requests])]
    if os.path.exists(parsed.out) and any(os.path.isfile(path) and parsed.out.samefile(path) for path in inputs):
        raise UserError(f"--out {parsed.out} is also an input. Give another --out.")


def _print_note(message: str) -> None:
    print(f"Note: {message}", file=sys.stderr)
