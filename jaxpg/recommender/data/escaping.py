"""Reversible escaping of the CSV cells that a spreadsheet would evaluate as formulas."""

import polars as pl

# Leading apostrophes are part of the pattern, so that escaping is injective.
_FORMULA = r"'*\s*[-=+@＝＋－＠]"
_PLAIN_NUMBER = r"^[-+]?\d+(\.\d+)?$"
# Where a spreadsheet splits cells at semicolons or tabs, a formula can also start after one of those.
_SEPARATOR = r"[;\t\r\n]"
_INNER_FORMULA = r"'*[^\S\t\r\n]*[-=+@]"


def escape_formulas(text: pl.Expr) -> pl.Expr:
    """Insert an apostrophe before each formula. A plain number such as `-5` is unchanged."""
    escaped = text.str.replace_all(f"({_SEPARATOR})({_INNER_FORMULA})", "${1}'${2}")
    return (
        pl.when(text.str.contains(_PLAIN_NUMBER)).then(text).otherwise(escaped.str.replace(f"^({_FORMULA})", "'${1}"))
    )


def unescape_formulas(text: pl.Series) -> pl.Series:
    """Invert `escape_formulas`."""
    unescaped = text.cast(pl.String).str.replace(f"^'({_FORMULA})", "${1}")
    return unescaped.str.replace_all(f"({_SEPARATOR})'({_INNER_FORMULA})", "${1}${2}")
