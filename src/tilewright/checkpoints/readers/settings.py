"""A quantization config, whose fields are checked as they are read."""

from collections.abc import Collection
from typing import Any, NoReturn

REQUIRED: Any = object()


class Settings:
    """Names and words may be in either case, and null counts as absent."""

    def __init__(self, fields: object, where: str) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{where} is {fields!r:.60}: want a JSON object")
        self.where = where
        self.fields = {name.lower(): value for name, value in fields.items() if value is not None}

    def refuse(self, name: str, wanted: str) -> NoReturn:
        came = f"{self.fields[name]!r:.80}" if name in self.fields else "missing"
        raise ValueError(f"{name} in {self.where} is {came}: want {wanted}")

    def _spelling(self, names: str) -> str:
        """`names` are one field's, as different writers have it."""
        return next((name for name in names.split() if name in self.fields), names.split()[0])

    def get(self, names: str, kind: type, default: Any = REQUIRED) -> Any:
        value = self.fields.get(name := self._spelling(names), default)
        if type(value) is not kind and (name in self.fields or default is REQUIRED):
            self.refuse(name, f"a value of type {kind.__name__}")
        return value

    def choice(self, names: str, among: Collection[Any], default: Any = REQUIRED) -> Any:
        value = self.fields.get(name := self._spelling(names), default)
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(one) and value == one for one in among):
            self.refuse(name, " or ".join(repr(one) for one in among if one is not None))
        return value

    def group_size(self, names: str) -> int:
        size = self.fields.get(name := self._spelling(names))
        if type(size) is not int or not (size == -1 or (size > 0 and size % 2 == 0)):
            self.refuse(name, "a positive, even number, or -1 for whole rows")
        return size

    def block(self, name: str) -> tuple[int, int]:
        sides: Any = self.fields.get(name)
        if isinstance(sides, str):  # as in "128x128"
            sides = [side.isdecimal() and int(side) for side in sides.split("x")]
        if not isinstance(sides, list) or [type(s) is int and s > 0 for s in sides] != [True] * 2:
            self.refuse(name, "two positive sizes")
        return sides[0], sides[1]

    def section(self, name: str) -> "Settings":
        return Settings(self.fields.get(name, {}), f"{self.where}.{name}")

    def forbid(self, *names: str) -> None:
        """Features that change what the weights mean, and that we do not have."""
        for name in names:
            if self.fields.get(name):
                self.refuse(name, "a checkpoint without it")
