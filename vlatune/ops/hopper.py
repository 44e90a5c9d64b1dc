"""The fastest tiles on an H100, as `benchmarks/tune_tiles.py` prints them. `Tiles` reads them."""

from typing import Any

TILES: dict[tuple[str | int, ...], tuple[Any, ...]] = {}
