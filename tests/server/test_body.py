from collections.abc import Callable, Mapping
from dataclasses import dataclass

from headlong.server.body import Fields, plain_fields


class Tensor:
    pass


@dataclass
class Params:
    count: int
    bias: Mapping[int, float] | None
    callback: Callable[[int], int] | None
    table: Tensor | None
    quoted: "Tensor | None"


def test_a_dataclass_gives_its_plain_fields_to_the_body():
    kinds = plain_fields(Params)
    assert list(kinds) == ["count", "bias"]
    assert Fields.parse(b'{"bias": {"421": 100}, "count": null}', 8).take_each(kinds) == {"bias": {421: 100.0}}
