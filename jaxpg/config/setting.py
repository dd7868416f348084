"""Declaring a setting as a dataclass field, and validating a value against the field's annotation with pydantic.

pydantic is imported at the first validation, so `--help` does not wait for it.
"""

import dataclasses
import reprlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from jaxpg.errors import UserError, make_unknown_name_error

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationError
    from pydantic_core import CoreSchema

AUTO: Literal["auto"] = "auto"


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one field of `Config`.

    Attributes:
        default: The value when neither the user nor a preset gives one.
        help: The text that `--help` shows.
        section: The heading under which `--help` lists the flag.
        traced: Runs that differ only in traced settings share one compiled program.
        sweepable: `--sweep` accepts the setting.
        operational: The setting does not affect what is learned, so a resume may change it.
        names_code: A value of the form "module:name" is imported.
        defines_task: The scores of runs that differ in the setting are not comparable.
        annotation: The field's type, with its constraints.
    """

    default: object
    help: str
    section: str
    traced: bool = False
    sweepable: bool = True
    operational: bool = False
    names_code: bool = False
    defines_task: bool = False
    annotation: object = object

    def read(self, name: str, value: object) -> Any:
        """Returns `value` converted to the setting's type. An error names the flag of `name`."""
        return validate_value(name, self.annotation, value)


@dataclasses.dataclass(frozen=True)
class ParseWith:
    """`Annotated` metadata that applies `parse` to a value before pydantic validates it.

    `parse` may raise a ValueError whose message continues the flag's name, such as "must be a number".
    """

    parse: Callable[[object], object]

    def __get_pydantic_core_schema__(self, source: object, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.parse, handler(source))


def make_section(title: str, **options: bool) -> Callable[..., Any]:
    """Returns `declare(default, help, **options)`, which makes the dataclass field of a setting in this section.

    Args:
        title: The section's heading in `--help`.
        **options: Defaults for the boolean attributes of `Setting`.
    """

    def declare_field(default: object, help: str, **overrides: bool) -> Any:
        setting = Setting(default, help, title, **options | overrides)
        return dataclasses.field(default_factory=lambda: default, metadata={"setting": setting})

    return declare_field


def collect_settings(config_type: type) -> dict[str, Setting]:
    """Returns the settings of a dataclass by name, each with its annotation."""
    return {
        field.name: dataclasses.replace(field.metadata["setting"], annotation=field.type)
        for field in dataclasses.fields(config_type)
    }


def format_flag(name: str) -> str:
    """Returns the command-line flag of a setting: `--num-envs` for `num_envs`."""
    return "--" + name.replace("_", "-")


def normalize_keyword(value: object) -> object:
    """Lowercases a string and replaces its underscores, so that "Monte_Carlo" matches "monte-carlo"."""
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


@cache
def _make_adapter(annotation: Any) -> "TypeAdapter[object]":
    from pydantic import TypeAdapter

    if get_origin(annotation) is Literal:
        annotation = Annotated[annotation, ParseWith(normalize_keyword)]
    return TypeAdapter(annotation)


def validate_value(name: str, annotation: object, value: object) -> Any:
    """Converts a flag's text, a TOML value or a Python value to a type.

    Args:
        name: The setting or option, whose flag an error names.
        annotation: The type, with any constraints as `Annotated` metadata.
        value: The value to convert.

    Returns:
        An instance of `annotation`.

    Raises:
        UserError: `value` is invalid.
    """
    from pydantic import ValidationError

    try:
        return _make_adapter(annotation).validate_python(value)
    except ValidationError as error:
        if get_origin(annotation) is Literal:
            raise make_unknown_name_error(format_flag(name), str(value), filter(None, get_args(annotation))) from None
        raise _make_user_error(name, value, error) from None
    except RecursionError:
        raise UserError(f"{format_flag(name)} is nested too deeply, or contains itself.") from None


def _make_user_error(name: str, value: object, error: "ValidationError") -> UserError:
    """Rewrites pydantic's errors, one for each member of a union, as one sentence."""
    requirements = []
    for detail in error.errors():
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, UserError):
            return cause
        requirements.append(str(cause or detail["msg"].partition(", ")[0].replace("Input should", "must")))
    first, *others = dict.fromkeys(requirements)
    requirement = " or ".join([first, *(other.removeprefix("must be ") for other in others)])
    shown_value = reprlib.Repr(maxstring=100, maxother=100).repr(value)
    return UserError(f"{format_flag(name)} {requirement}, not {shown_value}.")
