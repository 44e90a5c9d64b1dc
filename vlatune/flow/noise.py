"""The noise that an episode's replans start from."""

import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from vlatune.errors import InputError, match_choice
from vlatune.spec import Array

MAX_SCALE = 10.0


class Noise(NamedTuple):
    """`fresh` at every replan, `frozen` for the episode, or fresh and `scaled` by a factor."""

    kind: str = "fresh"
    scale: float = 1.0

    @classmethod
    def parse(cls, text: str) -> Self:
        name, colon, factor = text.partition(":")
        kind = match_choice("noise", name, ("fresh", "frozen", "scaled"))
        if kind != "scaled":
            if colon:
                raise InputError(f"Only scaled noise takes a factor: write {kind}, not {text!r}.")
            return cls(kind)
        try:
            scale = float(factor)
        except ValueError:
            scale = math.nan
        if not 0 <= scale <= MAX_SCALE:
            raise InputError(
                f"Scaled noise needs a factor from 0 to {MAX_SCALE:g}, as in scaled:0.5; "
                f"got {text!r}."
            )
        return cls(kind, abs(scale))

    def __str__(self) -> str:
        return f"scaled:{self.scale}".removesuffix(".0") if self.kind == "scaled" else self.kind

    def draws(self, shape: tuple[int, ...], seed: int, task: str, episode: int) -> Iterator[Array]:
        """One float32 draw for each replan of an episode; every setting gets the same ones."""
        generator = np.random.default_rng((seed, zlib.crc32(task.encode()), episode))
        while True:
            draw = generator.standard_normal(shape, np.float32)
            while self.kind == "frozen":
                yield draw
            yield draw * self.scale if self.kind == "scaled" else draw
