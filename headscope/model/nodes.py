"""Names of heads and layers, as users type them."""

import re
from collections.abc import Iterable
from typing import Any, Self, TypeAlias

from headscope.errors import HeadscopeError, is_whole

HeadLike: TypeAlias = str | tuple[int, int]
HeadsLike: TypeAlias = HeadLike | Iterable[HeadLike]
LayersLike: TypeAlias = int | str | Iterable[int]

_HEAD = re.compile(r"(\d{1,6})\.(\d{1,6})|L(\d{1,6})\.?H(\d{1,6})", re.IGNORECASE)
_LAYERS = re.compile(r"(\d{1,6})(?:\s*[-–]\s*(\d{1,6}))?")


class Head(str):
    """A head's name: a string that knows its layer and sorts by number.

    >>> sorted([Head(5, 10), Head(5, 2)])
    ['5.2', '5.10']
    """

    layer: int
    head: int

    def __new__(cls, layer: int, head: int) -> Self:
        name = super().__new__(cls, f"{int(layer)}.{int(head)}")
        name.layer, name.head = int(layer), int(head)
        return name

    def __reduce__(self) -> tuple[type["Head"], tuple[int, int]]:
        return Head, (self.layer, self.head)

    def __lt__(self, other: str) -> bool:
        if isinstance(other, Head):
            return (self.layer, self.head) < (other.layer, other.head)
        return super().__lt__(other)

    def __gt__(self, other: str) -> bool:
        return self != other and not self < other

    def __le__(self, other: str) -> bool:
        return not self > other

    def __ge__(self, other: str) -> bool:
        return not self < other


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and all(map(is_whole, value))


def parse_head(value: object) -> Head:
    if isinstance(value, Head):
        return value
    if isinstance(value, str) and (match := _HEAD.fullmatch(value.strip())):
        return Head(*(int(part) for part in match.groups() if part is not None))
    if isinstance(value, tuple | list) and _is_pair(value):
        return Head(*value)
    if isinstance(value, float):
        raise HeadscopeError(
            f"head {value!r} is a float, which cannot tell 5.1 from 5.10; put it in quotes"
        )
    raise HeadscopeError(f"cannot read {value!r} as a head; write layer.head, like 5.1, or L5H1")


def parse_heads(value: HeadsLike) -> list[Head]:
    """Heads in the order given, each once.

    >>> parse_heads("5.10, L5H1")
    ['5.10', '5.1']
    """
    return list(dict.fromkeys(map(parse_head, _parts(value))))


def _parts(value: HeadsLike) -> Iterable[object]:
    if isinstance(value, Head):
        return [value]
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if (isinstance(value, tuple) and _is_pair(value)) or not isinstance(value, Iterable):
        return [value]
    return value


def parse_receivers(value: HeadsLike, every_site: bool = False) -> list[tuple[Head, Any]]:
    """Inputs of heads. A head with no site stands for all three, if `every_site` allows that.

    >>> parse_receivers("9.9:q, 5.5:kv")
    [('9.9', 'q'), ('5.5', 'k'), ('5.5', 'v')]
    """
    receivers = []
    for part in _parts(value):
        name, _, sites = part.partition(":") if isinstance(part, str) else (part, "", "")
        head, sites = parse_head(name), sites.lower() or "qkv" * every_site
        if not sites or set(sites) - set("qkv"):
            raise HeadscopeError(
                f"cannot read {part!r} as a head's input; write {head}:q, {head}:k or {head}:v"
            )
        receivers += [(head, site) for site in sites]
    if not receivers:
        raise HeadscopeError("no head's input is named; write one like 5.5:k")
    return list(dict.fromkeys(receivers))


def parse_layers(value: LayersLike, n_layers: int) -> list[int]:
    """Layers in order, each once.

    >>> parse_layers("3-5,9", 12)
    [3, 4, 5, 9]
    """
    layers: list[object] = []
    if isinstance(value, str):
        for part in value.split(","):
            match = _LAYERS.fullmatch(part.strip())
            if not match or int(match[2] or match[1]) < int(match[1]):
                raise HeadscopeError(
                    f"cannot read {value!r} as layers; count from 0 and write 5 or 3-6,9"
                )
            layers += range(int(match[1]), int(match[2] or match[1]) + 1)
    else:
        layers += value if isinstance(value, Iterable) else [value]
    chosen = set()
    for layer in layers:
        if not is_whole(layer):
            raise HeadscopeError(f"layer {layer!r} is not a whole number; write 5 or '3-6,9'")
        if not 0 <= int(layer) < n_layers:
            raise HeadscopeError(
                f"layer {layer} is out of range: this model has layers 0 to {n_layers - 1}"
            )
        chosen.add(int(layer))
    return sorted(chosen)
