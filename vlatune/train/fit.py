"""The training loop of every policy family. An interrupted run resumes to the same weights."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vlatune.errors import InputError, RunError
from vlatune.models.small.heads.base import ActionHead, Context
from vlatune.train.examples import Examples

BATCH_SIZE = 256
# Encoding images costs far more than the rest of the network. So with cameras, a batch has fewer
# observations, and each is used with this many noise draws.
DRAWS_PER_IMAGE = 4
LEARNING_RATE = 2e-3
WARMUP_STEPS = 200
EXAMPLES_FOR_NORMALIZATION = 50_000
LOSS_CURVE_POINTS = 100
SECONDS_BETWEEN_SAVES = 10


class Trainer:
    """Trains a network in place with AdamW, drawing from torch's global random generator.

    Args:
        network: A newly built network. Its normalization statistics are set here.
        examples: The training set.
        total_steps: The number of optimizer steps in the whole training.
        resume_file: Where progress is saved. If the file exists, training resumes from it.
        identity: JSON values that identify this training, such as its seed and its data's hash.
            A `resume_file` that was saved with other values is refused.
    """

    def __init__(
        self,
        network: ActionHead,
        examples: Examples,
        total_steps: int,
        resume_file: Path,
        identity: Mapping[str, Any],
    ) -> None:
        self._network = network
        self._examples = examples
        self._total_steps = total_steps
        self._resume_file = resume_file
        self._identity_json = json.dumps(identity)

        state, chunk = examples.sample_for_normalization(EXAMPLES_FOR_NORMALIZATION, network.frame)
        network.fit_normalization(state, chunk)
        self._optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
        # The steps are divided into consecutive bins, one per point of the loss curve. Each row
        # holds a bin's summed loss and its number of steps so far.
        bin_count = min(LOSS_CURVE_POINTS, total_steps)
        self._loss_bins = torch.zeros(bin_count, 2, dtype=torch.float64)
        self.steps_done = 0
        if resume_file.exists():
            self._resume()

    def run(self) -> Iterator[float]:
        """Take the remaining optimizer steps, and yield the recent mean loss after each one."""
        last_save_time = time.monotonic()
        for step in range(self.steps_done, self._total_steps):
            loss = self._optimize(step)
            recent_loss = self._record_loss(step, loss)
            self.steps_done += 1
            if time.monotonic() > last_save_time + SECONDS_BETWEEN_SAVES:
                self._save_progress()
                last_save_time = time.monotonic()
            yield recent_loss

    def loss_curve(self) -> list[tuple[int, float]]:
        """Return (last step, mean loss) for each bin of steps, with four significant digits."""
        loss_sums, step_counts = self._loss_bins.unbind(1)
        last_steps = step_counts.cumsum(0).long().tolist()
        mean_losses = (loss_sums / step_counts).tolist()
        rounded_losses = [float(f"{loss:.4g}") for loss in mean_losses]
        return list(zip(last_steps, rounded_losses, strict=True))

    def _optimize(self, step: int) -> float:
        """Take one optimizer step, and return its loss."""
        self._optimizer.param_groups[0]["lr"] = self._learning_rate(step)
        loss = self._batch_loss(progress=step / self._total_steps)
        if not loss.isfinite():
            raise RunError(
                f"The loss became NaN at step {step}. Look for extreme values in the data."
            )
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.item()

    def _learning_rate(self, step: int) -> float:
        """Return a rate that warms up, holds, and falls linearly to zero over the second half.

        The decay averages out the noise in the weights, as a moving average of them would.
        """
        warmup_steps = min(WARMUP_STEPS, self._total_steps / 10)
        warmup_factor = (step + 1) / warmup_steps
        decay_factor = 2 * (1 - step / self._total_steps)  # 1 at the halfway point
        return LEARNING_RATE * min(1, warmup_factor, decay_factor)

    def _batch_loss(self, progress: float) -> torch.Tensor:
        """Draw a batch and return its loss. `progress` is the fraction of the training done."""
        network = self._network
        has_cameras = len(network.eyes) > 0
        draws = DRAWS_PER_IMAGE if has_cameras else 1
        batch_size = max(network.examples_per_batch(BATCH_SIZE) // draws, 1)
        inputs, past, chunk = self._examples.sample_batch(
            batch_size, network.frame, network.PAST_ACTIONS
        )

        def repeat_for_draws(batch: torch.Tensor) -> torch.Tensor:
            return batch.repeat_interleave(draws, dim=0)

        context = Context(
            state=repeat_for_draws(inputs.state),
            encoded=repeat_for_draws(network.encode(inputs)),
            past=repeat_for_draws(network.frame.to_local(inputs.state, past)),
        )
        target = repeat_for_draws(network.normalize(inputs.state, chunk))
        return network.loss(context, target, progress)

    def _record_loss(self, step: int, loss: float) -> float:
        """Add `loss` to the bin of `step`, and return that bin's mean loss so far."""
        current_bin = self._loss_bins[step * len(self._loss_bins) // self._total_steps]
        current_bin += torch.tensor([loss, 1])
        loss_sum, step_count = current_bin.tolist()
        return loss_sum / step_count

    def _save_progress(self) -> None:
        """Write the weights, the optimizer's state, the losses and the generator's state.

        The file is replaced atomically. Its keys are a stored format.
        """
        tensors = {"sums": self._loss_bins, "generator": torch.get_rng_state()}
        for name, weight in self._network.named_parameters():
            tensors[f"weight/{name}"] = weight.data
            for kind, value in self._optimizer.state[weight].items():
                tensors[f"{kind}/{name}"] = value
        metadata = {"purpose": self._identity_json}
        partial_file = self._resume_file.with_suffix(".partial")
        try:
            partial_file.write_bytes(safetensors.torch.save(tensors, metadata))
            partial_file.replace(self._resume_file)
        except OSError as error:
            partial_file.unlink(missing_ok=True)
            raise RunError(
                f"Cannot write {partial_file}: {error.strerror}. Fix that, and run the same "
                "command to resume."
            ) from None

    def _resume(self) -> None:
        """Restore everything that `_save_progress` wrote."""
        try:
            with safetensors.safe_open(self._resume_file, "pt") as file:
                saved_identity = json.loads(file.metadata()["purpose"])
            tensors = safetensors.torch.load(self._resume_file.read_bytes())
        except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"Cannot resume from {self._resume_file}: {error}. Delete that file to start over."
            ) from None
        # Both identities have been through JSON, so tuples have become lists in both.
        for key, value in json.loads(self._identity_json).items():
            if saved_identity.get(key) != value:
                raise InputError(
                    f"{self._resume_file.parent} holds an unfinished training whose {key} differs. "
                    "Run that training's command again, or choose another --out."
                )

        torch.set_rng_state(tensors["generator"])
        self._loss_bins = tensors["sums"]
        _, step_counts = self._loss_bins.unbind(1)
        self.steps_done = int(step_counts.sum())
        for name, weight in self._network.named_parameters():
            saved = {
                key.removesuffix(f"/{name}"): tensor
                for key, tensor in tensors.items()
                if key.endswith(f"/{name}")
            }
            weight.data.copy_(saved.pop("weight"))
            self._optimizer.state[weight] = saved
