"""The small network under every family that `vlatune train` fits."""

from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.config import StrictModel
from vlatune.models.small.coordinates import CoordinateFrame, PushTFrame
from vlatune.models.small.image_encoder import FEATURES, ImageEncoders

TIME_FREQUENCIES = 8
PROMPT_FEATURES = 16


class MlpShape(StrictModel):
    state_dim: int = Field(ge=1, le=10_000)
    action_dim: int = Field(ge=1, le=1000)
    horizon: int = Field(ge=1, le=1000)
    frame: Literal["plain", "pusht"] = "plain"
    anchored: tuple[int, ...] = ()  # see Frame
    width: int = Field(256, ge=1, le=4096)
    blocks: int = Field(3, ge=1, le=64)
    cameras: tuple[str, ...] = ()
    prompts: tuple[str, ...] = ()  # the instructions that it tells apart; it reads no language

    @property
    def chunk_size(self) -> int:
        return self.horizon * self.action_dim


class NetworkInputs(NamedTuple):
    """A batch of observations, as the network takes them."""

    state: Tensor  # [B, D]
    views: Tensor  # uint8 [B, cameras, SIDE, SIDE, 3]
    prompt: Tensor  # [B], into the shape's prompts


class Standardiser(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def fit(self, examples: Tensor, if_constant: float) -> None:
        self.mean, deviation = examples.mean(dim=0), examples.std(dim=0, correction=0)
        varies = deviation > 1e-6 * self.mean.abs() + 1e-12  # by more than rounding
        self.scale = torch.where(varies, deviation, if_constant)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.scale

    def undo(self, values: Tensor) -> Tensor:
        return values * self.scale + self.mean


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner = nn.Linear(width, width)
        self.outer = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.outer(F.silu(self.inner(self.norm(hidden))))


class SmallNetwork(nn.Module):
    """An encoder that runs once a chunk, and a residual MLP that runs once an evaluation."""

    frequencies: Tensor

    def assemble(self, shape: MlpShape, inputs: int, times: int, outputs: int) -> None:
        """With a head of so many inputs, times and outputs."""
        nn.Module.__init__(self)
        self.frame = PushTFrame() if shape.frame == "pusht" else CoordinateFrame(shape.anchored)
        features = self.frame.features(torch.zeros(1, shape.state_dim)).shape[1]
        width = shape.width
        self.feature_units = Standardiser(features)
        self.action_units = Standardiser(shape.horizon, shape.action_dim)
        self.eyes = ImageEncoders(shape.cameras)
        self.prompts = nn.Embedding(len(shape.prompts), PROMPT_FEATURES) if shape.prompts else None
        features += FEATURES * len(shape.cameras) + PROMPT_FEATURES * bool(shape.prompts)
        self.encoder = nn.Sequential(
            *(nn.Linear(features, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, width),
        )
        self.register_buffer("frequencies", torch.logspace(0, 1.5, TIME_FREQUENCIES))
        self.input = nn.Linear(inputs + times * 2 * TIME_FREQUENCIES, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(shape.blocks)))
        self.output = nn.Linear(width, outputs)

    def fit_units(self, state: Tensor, chunk: Tensor) -> None:
        self.feature_units.fit(self.frame.features(state), if_constant=1.0)
        self.action_units.fit(self.frame.to_local(state, chunk), if_constant=1e-6)

    def normalise(self, state: Tensor, chunk: Tensor) -> Tensor:
        return self.action_units(self.frame.to_local(state, chunk))

    def denormalise(self, state: Tensor, x: Tensor) -> Tensor:
        return self.frame.to_world(state, self.action_units.undo(x))

    def encode(self, senses: NetworkInputs) -> Tensor:
        dtype = self.output.weight.dtype
        features = [self.feature_units(self.frame.features(senses.state)).to(dtype)]
        if self.eyes:
            features += self.eyes(senses.views, dtype)
        if self.prompts:
            features.append(self.prompts(senses.prompt).to(dtype))
        return self.encoder(torch.cat(features, dim=1))

    def head(self, encoded: Tensor, inputs: Tensor, *times: Tensor) -> Tensor:
        """Each of `times` has the leading shape of `inputs`, and runs from 0 to 1."""
        phases = [t[..., None] * self.frequencies for t in times]
        waves = [wave for phase in phases for wave in (phase.sin(), phase.cos())]
        inputs = torch.cat([inputs, *waves], dim=-1).to(encoded.dtype)
        return self.output(self.blocks(encoded + self.input(inputs))).float()

    def set_precision(self, dtype: torch.dtype) -> None:
        """Convert the weights only: in bf16, positions would lose whole pixels."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)
