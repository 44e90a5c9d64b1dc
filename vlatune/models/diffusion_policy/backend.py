"""lerobot's Diffusion Policy, on lerobot's own network and diffusers' schedulers."""

import functools
import hashlib
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlatune.backends.sampler import Sampler
from vlatune.errors import InputError
from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.small.heads.base import RTC_NEEDS_FLOW
from vlatune.models.transforms.images import resize_bytes, to_device
from vlatune.models.vla import lerobot
from vlatune.models.vla.lerobot import ACTION, NORMALIZE, RENAME, STATE, UNNORMALIZE, Pipeline
from vlatune.models.vla.recipe import name_cameras
from vlatune.plugins import require_package
from vlatune.spec import Observation, PolicySpec

WORLD = "observation.environment_state"  # it follows the robot's own numbers in the state
FIXED = {"solver": "its scheduler is its own solver, and N counts its steps", "rtc": RTC_NEEDS_FLOW}
DDPM_FIXED = {"noise": "DDPM adds noise of its own at every step"}


class LerobotDiffusion(Sampler):
    device: torch.device

    def __init__(
        self,
        folder: CheckpointFolder,
        stated: Mapping[str, Any],
        card: ModelCard,
        device: torch.device,
    ) -> None:
        card.allow("a Diffusion Policy", "cameras")
        before = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, NORMALIZE))
        after, inputs = (
            Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (UNNORMALIZE,)),
            stated["input_features"],
        )
        views = lerobot.image_features(stated)
        self._scalings = {
            key: lerobot.read_normalizer(before[NORMALIZE], key, inputs[key]["type"], inputs).to(
                device
            )
            for key in (STATE, WORLD, *views)
            if key in inputs
        }
        self._actions = lerobot.read_normalizer(
            after[UNNORMALIZE], ACTION, "ACTION", stated["output_features"]
        )
        self._actions.to(device)
        self._folder, self.device, self._model = folder, device, _load_model(folder).to(device)
        cameras = (
            name_cameras(lerobot.observation_camera_names(views, before), card.cameras)
            if views
            else ()
        )
        self._views = dict(zip(views, cameras, strict=True))
        self._config = config = self._model.config
        self._schedulers = functools.cache(self._scheduler)
        self._sizes = [self._scalings[key].size for key in (STATE, WORLD) if key in inputs]
        self.spec = PolicySpec(
            config.horizon - config.n_obs_steps + 1,  # its window starts at the oldest observation
            *(self._actions.size, config.n_action_steps, self._model.num_inference_steps, cameras),
            state_dim=sum(self._sizes),
            latent_shape=(config.horizon, self._actions.size),
            large=True,
            history=config.n_obs_steps - 1,
            fixed=FIXED | (DDPM_FIXED if config.noise_scheduler_type == "DDPM" else {}),
        )
        self.origins = dict.fromkeys("HsN", "config.json")

    def encode(self, obs: Observation) -> Tensor:
        moments = [*(obs.past or [obs] * self.spec.history), obs]
        state = torch.stack(
            [torch.tensor(then.state, device=self.device) for then in moments], dim=1
        )
        parts = zip((STATE, WORLD), state.split(self._sizes, dim=2), strict=False)
        batch = {key: self._scalings[key].normalise(part) for key, part in parts}
        views = [self._view(key, moments) for key in self._views]
        if views:
            batch["observation.images"] = torch.stack(views, dim=2)
        return self._model._prepare_global_conditioning(batch)

    def solve(
        self, context: Tensor, x: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        # DDPM draws more noise at each step. Seeding it by the first keeps an episode repeatable.
        seeds = [zlib.crc32(row.tobytes()) for row in x.cpu().numpy()]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        scheduler = self._schedulers(solver_config.N)
        for level in scheduler.timesteps:
            levels = torch.full(x.shape[:1], int(level), device=self.device)
            predicted = self._model.unet(x, levels, global_cond=context)
            x = scheduler.step(predicted, level, x, generator=generators).prev_sample
        return x[:, self.spec.history :]

    def decode(self, context: Tensor, x: Tensor) -> Tensor:
        return self._actions.unnormalize(x)

    def checkpoint_hash(self) -> str:
        return hashlib.sha256(self._folder.digest()).hexdigest()

    def checkpoint_facts(self) -> dict[str, str]:
        count = sum(weight.numel() for weight in self._model.parameters())
        return {
            "kind": f"Diffusion Policy (lerobot), sampled by {self._config.noise_scheduler_type}",
            "tensors": f"all present: {count / 1e6:,.1f} M parameters",
            "statistics": f"state: {self._scalings[STATE]}; actions: {self._actions}",
            "history": f"It looks at {self._config.n_obs_steps} steps",
        }

    def _view(self, key: str, moments: list[Observation]) -> Tensor:
        name, size = self._views[key], tuple(self._config.input_features[key].shape[1:])
        frames = torch.stack([to_device(then.images[name], self.device) for then in moments], dim=1)
        if (
            frames.shape[3:] != size and self._config.resize_shape is None
        ):  # or its crop would differ
            flat = resize_bytes(frames.flatten(0, 1), size, "bilinear")
            frames = flat.unflatten(0, frames.shape[:2])
        return self._scalings[key].normalise(frames / 255)

    def _scheduler(self, N: int) -> Any:
        if self._config.num_train_timesteps < N:
            raise InputError(f"This policy takes N up to {self._config.num_train_timesteps}.")
        scheduler = type(self._model.noise_scheduler).from_config(
            self._model.noise_scheduler.config
        )
        scheduler.set_timesteps(N)
        return scheduler


def _load_model(folder: CheckpointFolder) -> Any:
    require_package("lerobot", "A Diffusion Policy checkpoint", "lerobot")
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionModel

    config = PreTrainedConfig.from_pretrained(folder.path)
    config.pretrained_backbone_weights, config.compile_model = None, False  # the file has them all
    with torch.random.fork_rng(devices=[]):
        model = DiffusionModel(config).eval()
    weights = Weights(folder.name, Weights.files_in(folder))
    for name, tensor in model.state_dict().items():
        tensor.copy_(weights.read(f"diffusion.{name}", *tensor.shape))
    weights.finish()
    return model
