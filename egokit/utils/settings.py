"""Validated settings from a YAML file or the command line. An unknown key is an error."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from egokit.utils.errors import InputError, make_unknown_name_error

FILE_NAME = r"^\w[\w.-]*$"  # The pattern for a setting that becomes a file name.


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: object, source: object) -> Self:
        """Validate `values`, or raise an `InputError` that starts with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as validation_error:
            error = validation_error.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] != "extra_forbidden":
            raise InputError(f"{source}, at {key or 'the top level'}: {error['msg']}.")
        valid_keys = list(cls.model_fields)
        if len(error["loc"]) > 1:
            schemas = cls.model_json_schema().get("$defs", {}).values()
            valid_keys = sorted({name for s in schemas for name in s.get("properties", ())})
        reason = make_unknown_name_error("setting", error["loc"][-1], valid_keys)
        raise InputError(f"{source}, at {key}: {reason}")
