"""The building blocks of the schema: the base class of every section, and the types that settings take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from workbench import dtypes


class Section(BaseModel):
    """A mapping in wb.yaml. It refuses unknown keys, and each field's docstring goes into the manual."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _heading_alone_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def should(rule: str) -> PydanticCustomError:
    """Make the error that a validator raises. `rule` completes "VALUE should ...", as in "be a number"."""
    return PydanticCustomError("broken_rule", "should {rule}", {"rule": rule})


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise should("be a number")
    return value


def _canonical_dtype(value: Any) -> str:
    names = [*dtypes.DTYPES, "auto"]
    name = dtypes.canonical(str(value))
    if name not in names:
        # Raised as pydantic's own error for a `Literal`, so that a typo gets the same suggestion.
        expected = ", ".join(map(repr, names))
        raise PydanticCustomError("literal_error", "should be {expected}", {"expected": expected})
    return name


def _refuse_null_character(value: str) -> str:
    if "\0" in value:
        raise should("not hold a null character")
    return value


def _wrap_in_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | dict) else value


ONE_IS_LIST = BeforeValidator(_wrap_in_list)
"""Where a list is expected, reads a single item as a list of one, and null as an empty list."""
NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
"""Refuses true and false, which pydantic would take for 1 and 0."""
LOWER_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
"""Accepts a choice in any letter case."""
EMPTY_IS_MAPPING = BeforeValidator(lambda value: {} if value is None else value)
"""Accepts a key with nothing below it, which YAML reads as null, as an empty mapping."""

Count = Annotated[int, Field(ge=0, le=10**12), NOT_BOOLEAN]
PositiveCount = Annotated[int, Field(ge=1, le=10**12), NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0), NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0), NOT_BOOLEAN]
Name = Annotated[str, Field(min_length=1), AfterValidator(_refuse_null_character)]
"""Text that is not empty and that the operating system can take as a path or an argument."""
DtypeName = Annotated[str, BeforeValidator(_canonical_dtype)]
"""A name in `dtypes.DTYPES`, or auto. torch's spellings, such as bfloat16, are accepted."""
