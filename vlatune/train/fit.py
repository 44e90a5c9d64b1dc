"""The one training loop, which can stop and go on to the same weights."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

from vlatune.errors import InputError, RunError
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.train.examples import Examples

BATCH = 256
DRAWS_A_PICTURE = 4  # an eye costs far more than the rest, so each encoding serves several draws
LEARNING_RATE = 2e-3
WARMUP_STEPS = 200
EXAMPLES_FOR_UNITS = 50_000
CURVE_POINTS = 100
SECONDS_BETWEEN_SAVES = 10


class Training:
    """It draws from torch's global generator. `purpose` tells its saved state from another's."""

    def __init__(
        self, network: ActionHead, examples: Examples, steps: int, saved: Path, purpose: str
    ) -> None:
        self._network, self._examples, self._steps = network, examples, steps
        self._saved, self._purpose = saved, purpose
        network.fit_units(*examples.sample_of_units(EXAMPLES_FOR_UNITS, network.frame))
        self._optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
        self._sums = torch.zeros(min(CURVE_POINTS, steps), 2, dtype=torch.float64)  # loss, count
        self.done = 0
        if saved.exists():
            self._restore()

    def run(self) -> Iterator[float]:
        """Take the steps that are left, yielding the recent mean loss after each."""
        warmup, saved_at = min(WARMUP_STEPS, self._steps / 10), time.monotonic()
        while (step := self.done) < self._steps:
            # Falling to zero over the second half averages the weights, as a moving average would.
            share = min(1, (step + 1) / warmup, 2 * (1 - step / self._steps))
            self._optimizer.param_groups[0]["lr"] = LEARNING_RATE * share
            loss = self._loss(step / self._steps)
            if not loss.isfinite():
                raise RunError(
                    f"The loss became NaN at step {step}. Look for extreme values in the data."
                )
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            recent = self._sums[step * len(self._sums) // self._steps]
            recent += torch.tensor([loss.item(), 1])
            self.done += 1
            if time.monotonic() > saved_at + SECONDS_BETWEEN_SAVES:
                self._save()
                saved_at = time.monotonic()
            yield float(recent[0] / recent[1])

    def curve(self) -> list[tuple[int, float]]:
        """The mean loss of each stretch of steps, by the step that ends it."""
        ends, means = self._sums[:, 1].cumsum(0).long(), self._sums[:, 0] / self._sums[:, 1]
        return [
            (end, float(f"{mean:.4g}"))
            for end, mean in zip(ends.tolist(), means.tolist(), strict=True)
        ]

    def _loss(self, progress: float) -> torch.Tensor:
        network = self._network
        draws = DRAWS_A_PICTURE if network.eyes else 1
        count = max(network.examples_a_batch(BATCH) // draws, 1)
        senses, past, chunk = self._examples.draw(count, network.frame, network.PAST_ACTIONS)
        local = network.frame.to_local(senses.state, past)
        parts = senses.state, network.encode(senses), local, network.normalise(senses.state, chunk)
        *context, target = (part.repeat_interleave(draws, dim=0) for part in parts)
        return network.loss(Context(*context), target, progress)

    def _save(self) -> None:
        tensors = {"sums": self._sums, "generator": torch.get_rng_state()}
        for name, weight in self._network.named_parameters():
            tensors[f"weight/{name}"] = weight.data
            tensors |= {
                f"{key}/{name}": value for key, value in self._optimizer.state[weight].items()
            }
        partial = self._saved.with_suffix(".partial")
        try:
            partial.write_bytes(safetensors.torch.save(tensors, {"purpose": self._purpose}))
            partial.replace(self._saved)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise RunError(
                f"Cannot write {partial}: {error.strerror}. The same command resumes."
            ) from None

    def _restore(self) -> None:
        try:
            with safetensors.safe_open(self._saved, "pt") as file:
                before = json.loads(file.metadata()["purpose"])
            tensors = safetensors.torch.load(self._saved.read_bytes())
        except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot resume from {self._saved}: {error}. Delete it.") from None
        if changed := [
            key for key, now in json.loads(self._purpose).items() if before.get(key) != now
        ]:
            raise InputError(
                f"{self._saved.parent} holds an unfinished training whose {changed[0]} differs. "
                "Run that command again, or choose another --out."
            )
        torch.set_rng_state(tensors["generator"])
        self._sums = tensors["sums"]
        self.done = int(self._sums[:, 1].sum())
        for name, weight in self._network.named_parameters():
            own = {
                k.partition("/")[0]: v for k, v in tensors.items() if k.partition("/")[2] == name
            }
            weight.data.copy_(own.pop("weight"))
            self._optimizer.state[weight] = own
