from dataclasses import dataclass, field

import pytest

from headtally import HeadtallyError
from headtally.settings import build_settings


@dataclass(frozen=True)
class Example:
    device: int | str = 0
    sizes: list[int] = field(default_factory=list)
    limits: tuple[float, float] | None = None


@pytest.mark.parametrize(
    "values", [{"device": 1}, {"device": "cuda"}, {"sizes": [1, 2]}, {"limits": None}]
)
def test_unions_and_lists_accept_each_valid_value(values):
    assert build_settings(Example, values, "file") == Example(**values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"device": 1.5}, "file: device must be a whole number or text in quotes, not 1.5"),
        ({"device": None}, "file: device must be a whole number or text in quotes"),
        ({"sizes": [1, "secret"]}, "file: sizes 2 must be a whole number"),
        ({"sizes": "secret"}, "file: sizes must be a list"),
        ({"limits": [1, float("nan")]}, "file: limits 2 must be a number, not nan"),
        ({"limits": [1]}, "file: limits must be a list of 2"),
    ],
)
def test_type_mismatch_names_the_key_and_never_echoes_a_string(values, message):
    with pytest.raises(HeadtallyError) as raised:
        build_settings(Example, values, "file")
    assert str(raised.value) == message
