"""The kinds of value that settings take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from workbench import dtypes


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _heading_alone_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _dtype_name(value: Any) -> str:
    names = [*dtypes.DTYPES, "auto"]
    name = dtypes.canonical(str(value))
    if name not in names:
        raise PydanticCustomError("literal_error", "should be {expected}", {"expected": repr(names)[1:-1]})
    return name


def _no_null_character(value: str) -> str:
    if "\0" in value:
        raise ValueError("should not hold a null character")
    return value


def fraction_or_steps(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("should be a fraction below 1, or a whole number of steps")
    return value


def _one_as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | dict) else value


ONE_IS_LIST = BeforeValidator(_one_as_list)
NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
LOWER_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
EMPTY_IS_MAPPING = BeforeValidator(lambda value: {} if value is None else value)

Count = Annotated[int, Field(ge=0, le=10**12), NOT_BOOLEAN]
PositiveCount = Annotated[int, Field(ge=1, le=10**12), NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0), NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0), NOT_BOOLEAN]
Name = Annotated[str, Field(min_length=1), AfterValidator(_no_null_character)]
DtypeName = Annotated[str, BeforeValidator(_dtype_name)]
