"""A policy whose network vlatune owns, and so can time by stage or export."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vlatune.backends.base import Backend
from vlatune.backends.sampler import Sampler
from vlatune.spec import Array, Observation

SHORT = "wait"  # over a bucket of tokens shorter than the next
LONG = "pick up the black bowl between the plate and the ramekin and place it on the plate"


class Staged(Sampler):
    network: Any

    @abstractmethod
    def preprocess(self, obs: Observation) -> Any:
        """The network's inputs, on its device."""

    @abstractmethod
    def prefix(self, inputs: Any) -> Any:
        """The context."""

    def encode(self, obs: Observation) -> Any:
        return self.prefix(self.preprocess(obs))

    def prompts_to_try(self) -> Sequence[str]:
        """Of different lengths, the most typical first."""
        return LONG, SHORT

    def trials(self, *sizes: tuple[int, int]) -> Iterator[tuple[Observation, Array]]:
        """An observation and noise for each (rows, samples), each with another prompt and frame."""
        generator, prompts = np.random.default_rng(0), self.prompts_to_try()
        state = generator.normal(0, 0.3, (1, self.spec.state_dim or 0))  # one: it affects lengths
        for number, (rows, K) in enumerate(sizes):
            shape = (rows, 256 + 96 * (number % 3 == 1), 256 + 192 * (number % 3 == 2), 3)
            images = {n: generator.integers(256, size=shape, dtype="u1") for n in self.spec.cameras}
            obs = Observation(
                state.repeat(rows, axis=0), images, [prompts[number % len(prompts)]] * rows
            )
            yield obs, generator.standard_normal((rows, K, *self.spec.noise_shape), np.float32)


def typical_prompt(policy: Backend) -> str:
    return policy.prompts_to_try()[0] if isinstance(policy, Staged) else ""
