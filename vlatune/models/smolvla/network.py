"""SmolVLA's forward pass.

The "prefix" runs once per observation: a language model reads the images, the prompt and the state.
The action expert then runs at every solver step, as the time t falls from 1 (noise) to 0 (actions).

Shapes: B observations, K samples of each, L text tokens, P prefix tokens (images, text and the
state), n tokens per image, H actions per chunk, D state numbers, and heads of size d.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.models.smolvla.architecture import Architecture
from vlatune.models.smolvla.llama import LlamaExpert, LlamaPrefix
from vlatune.models.smolvla.vision import ImageEncoder
from vlatune.models.vla.layers import time_sinusoids
from vlatune.models.vla.network import EagerNetwork
from vlatune.models.vla.parts import LayerLoader, compose_linears, linear_from
from vlatune.ops.onednn import OneDnnOps
from vlatune.ops.plain import Rope

# The prefixes of tensor names in a checkpoint.
VLM = "vlm_with_expert.vlm"
LANGUAGE = f"{VLM}.model.text_model"
EXPERT = "vlm_with_expert.lm_expert"


class SmolVlaSizes(NamedTuple):
    """What the processor must know about the network."""

    horizon: int  # actions per chunk
    action_dim: int  # of the noise, which is padded beyond the robot's actions
    state_dim: int  # likewise padded
    vocabulary_size: int


class SmolVlaContext(NamedTuple):
    """What the prefix leaves for the solver's steps. The field names are ONNX input names."""

    cache: Tensor  # the KV cache, [B, P, 2 · expert layers · key heads, d]
    lengths: Tensor  # [B]: the number of prefix tokens, without padding
    cos: Tensor  # the actions' rotary embedding in self-attention, [B, 1, H, d / 2]
    sin: Tensor


class SmolVlaNetwork(EagerNetwork):
    """SmolVLM (a SigLIP vision tower and a Llama), and an action expert that reads its KV cache."""

    HAS_SEPARATE_VISION_STAGE = True

    def __init__(self, loader: LayerLoader, architecture: Architecture) -> None:
        super().__init__()
        weights = loader.weights
        self.architecture = architecture
        self.device = loader.device
        self.dtype = loader.precision
        if OneDnnOps.can_run(self.device, self.dtype):
            self.ops = OneDnnOps()
        self.prefix = LlamaPrefix(loader, LANGUAGE, architecture)
        table_name = weights.tied(f"{LANGUAGE}.embed_tokens.weight", f"{VLM}.lm_head.weight")
        self.token_embedding = loader.table(table_name, self.prefix.width)
        self.vision = ImageEncoder(loader, f"{VLM}.model", architecture, self.prefix.width)
        self.expert = LlamaExpert(loader, EXPERT, architecture, self.prefix)
        self._load_small_layers(loader.fp32)
        self.skipped_tensors = weights.check_all_read(self._unused_tensors())
        self.sizes = SmolVlaSizes(
            horizon=architecture.horizon,
            action_dim=self.action_in.in_features,
            state_dim=self.state_in.in_features,
            vocabulary_size=len(self.token_embedding),
        )

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Turn images [B, cameras, 3, side, side], from 0 to 255, into [B, cameras, n, width]."""
        tokens = self.vision(self.ops, pixels.flatten(0, 1) / 255 * 2 - 1)
        return tokens.unflatten(0, pixels.shape[:2]).float() * self.prefix.width**0.5

    def encode_prefix(
        self,
        image_tokens: Tensor,
        tokens: Tensor,
        attention_mask: Tensor,
        state: Tensor,
        marker_ids: Tensor,
    ) -> SmolVlaContext:
        """Run the language model once, and return the expert's KV cache.

        `tokens` [B, L] are padded on the right, where `attention_mask` [B, L] is false. The state
        [B, D] becomes one more token, between each row's text and its padding.
        `marker_ids` [3] are the two tokens that precede each image and the one that follows it.
        """
        device = attention_mask.device
        text_lengths = attention_mask.sum(dim=1)
        tokens = F.pad(tokens, (0, 1))  # room for the state, even in a row with no padding
        text_tokens = F.embedding(tokens, self.token_embedding).float() * self.prefix.width**0.5
        padded_state = F.pad(state, (0, self.state_in.in_features - state.shape[1]))
        is_state = torch.arange(tokens.shape[1], device=device) == text_lengths[:, None]
        state_token = self.state_in(padded_state)[:, None]
        text_and_state = torch.where(is_state[..., None], state_token, text_tokens)

        if self.architecture.has_image_markers:
            all_images = self._with_markers(image_tokens, marker_ids)
        else:
            all_images = image_tokens.flatten(1, 2)
        lengths = all_images.shape[1] + text_lengths + 1
        kv_by_layer = self.prefix(self.ops, torch.cat([all_images, text_and_state], dim=1), lengths)

        action_offsets = torch.arange(self.architecture.horizon, device=device)
        rope = self.prefix.rope(lengths[:, None, None] + action_offsets)
        cache = self.expert.build_cache(kv_by_layer)
        return SmolVlaContext(cache=cache, lengths=lengths, cos=rope.cos, sin=rope.sin)

    def embed_time(self, time: Tensor) -> Tensor:
        """Return the action tokens' bias [width] for `time`, a float64 scalar on the host."""
        sinusoids = time_sinusoids(time, self.time_in.in_features, self.architecture.time_periods)
        return self.time_in(sinusoids.to(self.device, non_blocking=True))

    def velocity(self, prefix: SmolVlaContext, x: Tensor, time_embedding: Tensor) -> Tensor:
        """Run the action expert, and return dx/dt at x [B, K, H, action_dim]."""
        tokens = self.ops.linear(x, self.action_in)
        tokens = self.ops.linear(F.silu(tokens + time_embedding), self.time_out)
        rope = Rope(prefix.cos, prefix.sin)
        out = self.expert(self.ops, tokens, prefix.cache, prefix.lengths, rope)
        return self.ops.linear(out, self.action_out)

    def _with_markers(self, image_tokens: Tensor, marker_ids: Tensor) -> Tensor:
        """Join the cameras' tokens [B, cameras, n, width] into one row, with markers around each.

        An empty slot (an image input that no camera fills) adds its markers, with no image.
        """
        markers = F.embedding(marker_ids, self.token_embedding).float()
        markers = markers.expand(image_tokens.shape[0], -1, -1)
        before_image = markers[:, :2]
        after_image = markers[:, 2:]
        parts = []
        for camera_tokens in image_tokens.unbind(1):
            parts += [before_image, camera_tokens, after_image]
        for _ in range(self.architecture.empty_slots):
            parts.append(markers)
        return torch.cat(parts, dim=1)

    def _load_small_layers(self, fp32: LayerLoader) -> None:
        """Load the layers for the state, the actions and the time."""
        width = self.architecture.expert_width
        state_dim = fp32.weights.shape("state_proj.weight")[-1]
        action_dim = fp32.weights.shape("action_in_proj.weight")[-1]
        self.state_in = fp32.linear("state_proj", state_dim, self.prefix.width)
        self.time_out = fp32.linear("action_time_mlp_out", width, width)
        self.action_out = fp32.linear("action_out_proj", width, action_dim)

        # One layer takes the action and the time side by side. Split in two, its time half can be
        # cached, and its action half folds into the layer before it.
        action_in = fp32.linear("action_in_proj", action_dim, width)
        action_and_time = fp32.linear("action_time_mlp_in", 2 * width, width)
        self.action_in = compose_linears(action_in, linear_from(action_and_time.weight[:, :width]))
        self.time_in = linear_from(action_and_time.weight[:, width:], action_and_time.bias)

    def _unused_tensors(self) -> str:
        """Return a regular expression for the checkpoint's tensors that no action depends on."""
        last_read = self.architecture.source_layers[-1]
        patterns = [
            rf"{VLM}\.lm_head",
            rf"{LANGUAGE}\.norm",
            rf"{LANGUAGE}\.layers\.{last_read}\.(mlp|post_att|self_attn\.[qo]_)",
        ]
        for index in range(last_read + 1, self.architecture.vlm_layers):
            patterns.append(rf"{LANGUAGE}\.layers\.{index}\.")
        return "|".join(patterns)
