"""The interface that everything downstream of a policy sees."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from vlatune.backends.placement import device_name
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError, describe_error, raised_inside
from vlatune.flow.guidance import RtcTarget
from vlatune.flow.solvers import SolverConfig
from vlatune.machine import available_cores, cpu_name
from vlatune.plugins import source_hash
from vlatune.spec import Array, Observation, PolicySpec

MAX_SAMPLES = 10_000
PLACEHOLDER_PROMPT = "wait"
BLANK_OBSERVATION_HINTS = "a blank observation", "Check its spec's state_dim and cameras"
DEFAULT_STATE_DIM = 5  # Push-T's, where a policy that names no environment runs


class Chunks(NamedTuple):
    """K sampled chunks for each of B observations, as float32 [B, K, H, A]."""

    actions: Array  # in the robot's units
    normalised: Array  # in the model's


class ModelInput(NamedTuple):
    """One observation as the network gets it."""

    images: Mapping[str, Array]  # uint8 [H, W, 3]
    text: str | None


class Backend(ABC):
    """A policy: observations in, chunks of actions out. It holds no episode state."""

    spec: PolicySpec
    device: str | torch.device = "cpu"
    dtype: torch.dtype = torch.float32
    origins: Mapping[str, str] = {}  # where H, s and N came from
    training: Mapping[str, Any] = {}  # what is known of it, for reports
    is_streaming = False
    is_black_box = False  # its weights and its noise are out of sight, on a server
    is_batch_invariant_server = (
        False  # which gives the same bits for a full batch, whatever it holds
    )
    batch: int | None = None  # the chunks to ask for at once, where that is not vlatune's choice
    batch_gpu_bytes = 0  # the GPU memory that such a batch takes, where it has been measured

    @abstractmethod
    def draw_chunks(
        self,
        obs: Observation,
        solver_configs: Sequence[SolverConfig],
        noise: Array,
        rtc_target: RtcTarget | None = None,
    ) -> Chunks:
        """Sample row b of `obs` at `depths[b]`, once for each draw in `noise` [B, K, ...]."""

    def draw_at_each(
        self, obs: Observation, solver_configs: Sequence[SolverConfig], noise: Array
    ) -> list[Chunks]:
        """All of `obs` at each of `solver_configs`, from the same noise."""
        return [
            self.draw_chunks(obs, [solver_config] * len(obs), noise)
            for solver_config in solver_configs
        ]

    def unsupported_knobs(self) -> Mapping[str, str]:
        """The reason why, for each knob that means nothing here. "rtc" stands for that join."""
        return self.spec.fixed

    def refuse_unsupported(self, asked: Mapping[str, Sequence[Any] | None]) -> None:
        """`asked` holds the values that the user gave for each knob."""
        idle = {"noise": ["fresh"], "K": [1]}
        for knob, reason in self.unsupported_knobs().items():
            if knob == "rtc" and "rtc" in (asked.get("join") or ()):
                raise InputError(f"This policy cannot join by rtc: {reason}. Try blend or splice.")
            if (values := asked.get(knob)) and list(values) != idle.get(knob):
                raise InputError(f"This policy has no {knob} to set: {reason}. Leave out --{knob}.")

    def require_possible(self, solver_config: SolverConfig, is_guided: bool = False) -> None:
        usual = SolverConfig(self.spec.N, "euler")._asdict()
        changed = {
            knob: [value] for knob, value in solver_config._asdict().items() if value != usual[knob]
        }
        self.refuse_unsupported(changed | {"join": ["rtc"] * is_guided})

    def require_runnable(self, setting: Setting) -> None:
        setting.require_fit(self.spec)
        for phase_setting in setting.phase_settings:
            self.require_possible(phase_setting.call.solver_config, phase_setting.call.is_guided)

    def device_kind(self) -> str:
        return torch.device(self.device).type

    def hardware_name(self) -> str:
        """What its timings hold for. Only a large policy is spread over a CPU's cores."""
        if torch.device(self.device).type != "cpu":
            return device_name(self.device)
        return f"{cpu_name()}, {available_cores()} cores" if self.spec.large else cpu_name()

    def engine_name(self) -> str | None:
        """What runs a VLA's network: "fused", "plain" or "onnx"."""
        return None

    def example(self, prompt: str = "", size: tuple[int, int] = (480, 640)) -> Observation:
        """A frame that is redder to the right and greener below, with a grid to show any crop."""
        y, x = np.indices(size)
        lines = (x % 80 < 4) | (y % 80 < 4)
        frame = (255 * np.stack([x / size[1], y / size[0], lines], axis=2)).astype(np.uint8)
        state = np.zeros((1, self.spec.state_dim or DEFAULT_STATE_DIM))
        if self.spec.reads_language and not prompt:
            prompt = PLACEHOLDER_PROMPT
        return Observation(state, dict.fromkeys(self.spec.cameras, frame[None]), [prompt])

    def evaluations(self, solver_config: SolverConfig) -> int | None:
        """Of the network, for one chunk; None if that cannot be known."""
        return solver_config.nfe

    def sample(
        self,
        obs: Observation,
        N: int | None = None,
        solver: str = "euler",
        *,
        noise: Array | torch.Tensor | None = None,
        samples: int | None = None,
    ) -> Array:
        """Actions in the robot's units: float32 [B, H, A], or [B, samples, H, A].

        `noise` is [B, *spec.noise_shape], or [B, samples, *spec.noise_shape]. Without it, the
        noise comes from torch's global generator.
        """
        solver_config, draws = self.prepare(obs, N, solver, noise, samples)
        actions = self.draw_chunks(obs, [solver_config] * len(obs), draws).actions
        require_finite(actions, [solver_config] * len(obs))
        return actions if samples else actions[:, 0]

    def stream(
        self, obs: Observation, N: int | None = None, *, noise: Array | torch.Tensor | None = None
    ) -> Iterator[Array]:
        """The same actions one by one, [B, A]. One that `is_streaming` gives each at once."""
        yield from self.sample(obs, N, noise=noise).swapaxes(0, 1)

    def prepare(
        self, obs: Observation, N: int | None, solver: str, noise: Any, samples: int | None
    ) -> tuple[SolverConfig, Array]:
        """Check `sample`'s arguments, and give its depth and its draws [B, K, *noise_shape]."""
        self.require_possible(
            solver_config := SolverConfig.parse(self.spec.N if N is None else N, solver)
        )
        self.check_observation(obs)
        self.spec.require_instruction(obs, "the observation has none. Give it as prompt=[...].")
        if samples is not None and not (
            isinstance(samples, Integral) and 1 <= samples <= MAX_SAMPLES
        ):
            raise InputError(f"samples must be from 1 to {MAX_SAMPLES}, not {samples!r}.")
        shape = (len(obs), *([samples] if samples else []), *self.spec.noise_shape)
        draws = torch.randn(shape).numpy() if noise is None else _given_noise(noise, shape)
        return solver_config, draws if samples else draws[:, None]

    def checkpoint_hash(self) -> str:
        """SHA-256 of the class's source, and of the modules, tensors and arrays that it holds."""
        digest = hashlib.sha256(source_hash(type(self)).encode())
        for _, held in sorted({**vars(type(self)), **vars(self), "": self}.items()):
            digest.update(_weights_hash(held))
        return digest.hexdigest()

    def served(self) -> Mapping[str, Any]:
        """What a server whose noise is out of sight says that it runs. A run keeps to it."""
        return {}

    def checkpoint_facts(self) -> dict[str, str]:
        """What `vlatune check` says of the checkpoint, by topic."""
        return {"kind": f"your own class, {type(self).__name__}"}

    def model_input(self, obs: Observation) -> ModelInput:
        """The first of `obs`, after all preprocessing that vlatune does."""
        images = {name: obs.images[name][0] for name in self.spec.cameras}
        return ModelInput(images, obs.prompt[0] if obs.prompt and obs.prompt[0] else None)

    def origin(self, knob: str) -> str:
        return self.origins.get(knob, "its spec")

    def check_observation(self, obs: Observation) -> None:
        if not isinstance(obs, Observation):
            raise InputError(f"obs must be a vlatune.Observation, not {type(obs).__name__}.")
        if self.spec.state_dim not in (None, obs.state.shape[1]):
            raise InputError(
                f"The policy takes a state of {self.spec.state_dim} numbers, "
                f"not {obs.state.shape[1]}."
            )
        wanted = (len(obs), self.spec.past_actions, self.spec.action_dim)
        if (
            self.spec.past_actions
            and obs.past_actions is not None
            and obs.past_actions.shape != wanted
        ):
            raise InputError(f"past_actions must have the shape {list(wanted)}.")
        if self.spec.history and len(obs.past) not in (0, self.spec.history):
            raise InputError(f"The policy takes {self.spec.history} `past` observations, or none.")
        for camera in self.spec.cameras:
            if camera not in obs.images:
                raise InputError(
                    f"The policy needs the camera {camera!r}; "
                    f"the observation has {', '.join(obs.images) or 'none'}."
                )


@contextlib.contextmanager
def as_input_error(
    seen: str = "these observations", fix: str = "Fix it, or choose another --env"
) -> Iterator[None]:
    """A policy that raises at its first observations does not fit them, which is bad input."""
    try:
        yield
    except (InputError, RunError):
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise RunError("There is too little memory for the policy at this batch size.") from None
    except Exception as error:
        if raised_inside(error, "models", "ops"):
            raise  # vlatune's own network, whose inputs were checked
        raise InputError(
            f"The policy does not run on {seen}: {describe_error(error)}. {fix}."
        ) from error


def require_finite(actions: Array, solver_configs: Sequence[SolverConfig]) -> None:
    """Stop at NaN or infinite actions, before they reach a simulator or a robot."""
    sound = np.isfinite(actions).reshape(len(actions), -1).all(axis=1)
    if not sound.all():
        N, solver = solver_configs[int(sound.argmin())]
        raise RunError(
            f"The policy gave NaN or infinite actions at N={N} with {solver}. Check its weights, "
            "its statistics, and that its velocity is finite for every t from 1 to 0."
        )


def _weights_hash(held: object, solver_config: int = 4) -> bytes:
    if isinstance(held, torch.nn.Module):
        held = held.state_dict()
    if isinstance(held, dict | list | tuple) and solver_config:
        parts = held.values() if isinstance(held, dict) else held
        return b"".join(_weights_hash(part, solver_config - 1) for part in parts)
    if isinstance(held, torch.Tensor):
        held = held.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(held, np.ndarray) and not held.dtype.hasobject:
        return hashlib.sha256(held.tobytes()).digest()
    return b""


def _given_noise(noise: Array | torch.Tensor, shape: tuple[int, ...]) -> Array:
    if isinstance(noise, torch.Tensor):
        noise = noise.detach().to("cpu", torch.float32).numpy()
    draws = np.asarray(noise, np.float32)
    if draws.shape != shape:
        raise InputError(f"noise must have the shape {list(shape)}, not {list(draws.shape)}.")
    if not np.isfinite(draws).all():
        raise InputError("noise holds NaN or infinity.")
    return draws
