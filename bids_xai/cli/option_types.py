"""The kinds of value that options take, as keywords of `add_argument`."""

import argparse
import math
from pathlib import Path
from typing import Any

LIST_OPTION: dict[str, Any] = {"nargs": "+", "action": "extend"}
LABELS_OPTION: dict[str, Any] = LIST_OPTION | {"metavar": "LABEL"}
FLAG_OPTION: dict[str, Any] = {"action": "store_true"}
FILE_OPTION: dict[str, Any] = {"type": Path, "metavar": "FILE"}
DIRECTORY_OPTION: dict[str, Any] = {"type": Path, "metavar": "DIR"}


class BoundedNumber:
    """An argparse type: a number from `low` to `high`, inclusive."""

    def __init__(self, kind: type[int] | type[float], low: float, high: float = math.inf) -> None:
        self.kind = kind
        self.low = low
        self.high = high
        self.__name__ = kind.__name__

    def __call__(self, text: str) -> float:
        if not self.low <= (value := self.kind(text)) <= self.high:
            allowed_range = (
                f"at least {self.low}" if math.isinf(self.high) else f"{self.low} to {self.high}"
            )
            raise argparse.ArgumentTypeError(f"must be {allowed_range}; got {text}")
        return value


def define_integer(low: int, high: float = math.inf) -> dict[str, Any]:
    """Return the `add_argument` keywords for an integer from `low` to `high`."""
    return {"type": BoundedNumber(int, low, high), "metavar": "N"}


def define_millimetres(low: float, high: float) -> dict[str, Any]:
    """Return the `add_argument` keywords for a length in mm from `low` to `high`."""
    return {"type": BoundedNumber(float, low, high), "metavar": "MM"}


def define_choices(*choices: str) -> dict[str, Any]:
    """Return the `add_argument` keywords for case-insensitive `choices`."""
    spellings = {choice.lower(): choice for choice in choices}
    return {"choices": choices, "type": lambda text: spellings.get(text.lower(), text)}
