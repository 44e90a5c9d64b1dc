"""Presents the `params/` of an openpi JAX checkpoint as the tensors that `PiNetwork` reads.

JAX stacks each array of a transformer over its layers, stores matrices as [inputs, outputs], and
gives attention heads an axis of their own. Each tensor is read, merged with any LoRA adapter and
rearranged only when the network asks for it.

A card is the user's TOML file about a model.
"""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints import orbax
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import StoredTensor, Weights
from vlatune.models.pi.network import EXPERT, LANGUAGE, PALIGEMMA, VISION
from vlatune.models.pi.presets import autoregressive_error
from vlatune.models.vla.siglip import NUM_HEADS

PARAMS = "params"  # the name of the subfolder, and of the root of the tree that is saved in it
# The prefixes of array names in a checkpoint.
JAX_GEMMA = "PaliGemma/llm"
JAX_SIGLIP = "PaliGemma/img"
# The layers outside the transformers. pi0 and pi0.5 each have some of them.
OUTER_LAYERS = (
    "action_in_proj",
    "action_out_proj",
    "state_proj",
    "time_mlp_in",
    "time_mlp_out",
    "action_time_mlp_in",
    "action_time_mlp_out",
)


class Gemma(NamedTuple):
    """A Gemma transformer: the language model or the expert, which JAX stores side by side."""

    name: str  # the prefix of its tensors' names in the network
    suffix: str  # what JAX appends to the names of its modules
    lora_rank: int  # in openpi's LoRA variant, whose alpha equals its rank


GEMMAS = (Gemma(LANGUAGE, "", lora_rank=16), Gemma(EXPERT, "_1", lora_rank=32))


class Adapter(NamedTuple):
    """The LoRA factors of one array, whose last two axes gain scale · a @ b."""

    a: orbax.OrbaxArray
    b: orbax.OrbaxArray
    scale: float
    sums_heads: bool  # each head's `a` multiplies the sum of all the heads' `b`


class TensorSource(NamedTuple):
    """How to make one of the network's tensors."""

    array: orbax.OrbaxArray
    position: tuple[int, ...]  # on the array's first axes, such as the layer
    rearrange: Callable[[Tensor], Tensor]
    adapter: Adapter | None


def is_jax(folder: CheckpointFolder) -> bool:
    """Return whether the folder has JAX's weights and no PyTorch weights, which openpi prefers."""
    return (folder.path / PARAMS).is_dir() and not folder.has("model.safetensors")


def is_pi05(folder: CheckpointFolder) -> bool:
    """Return whether the weights are pi0.5's and not pi0's. This reads only a small file."""
    return "time_mlp_in/kernel" in _array_names(folder)


def require_flow_model(folder: CheckpointFolder) -> None:
    """Refuse JAX weights that are neither pi0's nor pi0.5's. This reads only a small file."""
    names = _array_names(folder)
    if not any(name.startswith(JAX_GEMMA) for name in names):
        raise InputError(
            "This is a JAX checkpoint, but not one of openpi's: it has no PaliGemma. Wrap the "
            "policy in a class of your own (file.py:Name)."
        )
    if "action_in_proj/kernel" not in names:
        raise autoregressive_error("This checkpoint has no action expert, so it")


class JaxWeights(Weights):
    """The tensors of an openpi JAX checkpoint, under their PyTorch names, with LoRA merged.

    `lora_scales` is alpha / rank for the language model and for the action expert. It may be None
    if the adapters have openpi's own ranks, or if there are none.
    """

    def __init__(self, folder: CheckpointFolder, lora_scales: tuple[float, float] | None) -> None:
        super().__init__(folder.name, files=())
        self._params = folder.path / PARAMS
        arrays = orbax.open_arrays(folder, PARAMS)
        self._arrays = {_array_name(path): array for path, array in arrays.items()}
        self._unplaced = set(self._arrays)
        self._sources: dict[str, TensorSource] = {}
        if lora_scales and not any(name.endswith("/lora_a") for name in self._arrays):
            raise InputError("The card sets lora_scales, but the weights have no LoRA. Remove it.")

        self._place_siglip()
        self._place(f"{LANGUAGE}.embed_tokens.weight", f"{JAX_GEMMA}/embedder/input_embedding")
        for gemma, scale in zip(GEMMAS, lora_scales or (None, None), strict=True):
            self._place_gemma_norms(gemma)
            self._place_gemma_attention(gemma, scale)
            self._place_gemma_mlp(gemma)
        for layer in OUTER_LAYERS:
            self._place_dense(layer, layer)
        _require_all_placed(self.source, self._unplaced)
        self._unread = set(self._tensors)

    def read(self, name: str, *shape: int) -> Tensor:
        """Return a tensor, which must have this shape. One that LoRA adapts is float32."""
        if self.shape(name) != shape:
            return super().read(name, *shape)  # raises the error that gives both shapes
        self._unread.discard(name)
        source = self._sources[name]
        tensor = source.array.read(*source.position)
        if source.adapter:
            tensor = _merged(tensor, source.adapter, source.position)
        return source.rearrange(tensor)

    def _place_siglip(self) -> None:
        """Place the vision tower, and the projection of its output, which JAX calls its head."""
        embeddings = f"{VISION}.embeddings"
        convolution = f"{embeddings}.patch_embedding"
        self._place(f"{convolution}.weight", f"{JAX_SIGLIP}/embedding/kernel", _outputs_first)
        self._place(f"{convolution}.bias", f"{JAX_SIGLIP}/embedding/bias")
        positions = f"{embeddings}.position_embedding.weight"
        self._place(positions, f"{JAX_SIGLIP}/pos_embedding", _join_leading_axes)
        self._place_layer_norm(f"{VISION}.post_layernorm", f"{JAX_SIGLIP}/Transformer/encoder_norm")
        self._place_dense(f"{PALIGEMMA}.model.multi_modal_projector.linear", f"{JAX_SIGLIP}/head")

        layer = f"{VISION}.encoder.layers.{{}}"
        block = f"{JAX_SIGLIP}/Transformer/encoderblock"
        for number in (0, 1):
            self._place_layer_norm(f"{layer}.layer_norm{number + 1}", f"{block}/LayerNorm_{number}")
            self._place_dense(f"{layer}.mlp.fc{number + 1}", f"{block}/MlpBlock_0/Dense_{number}")
        attention = f"{block}/MultiHeadDotProductAttention_0"
        self._require_heads(f"{attention}/query/bias", axis=-2, count=NUM_HEADS)
        for jax_name in ("query", "key", "value"):
            projection = f"{layer}.self_attn.{jax_name[0]}_proj"
            self._place(f"{projection}.weight", f"{attention}/{jax_name}/kernel", _split_outputs)
            self._place(f"{projection}.bias", f"{attention}/{jax_name}/bias", torch.flatten)
        self._place_dense(f"{layer}.self_attn.out_proj", f"{attention}/out")

    def _place_gemma_norms(self, gemma: Gemma) -> None:
        """Place each norm's scale, or the layer with which pi0.5 computes it from the time."""
        jax_names = {
            "layers.{}.input_layernorm": "layers/pre_attention_norm",
            "layers.{}.post_attention_layernorm": "layers/pre_ffw_norm",
            "norm": "final_norm",
        }
        for name, jax_name in jax_names.items():
            module = f"{JAX_GEMMA}/{jax_name}{gemma.suffix}"
            self._place(f"{gemma.name}.{name}.weight", f"{module}/scale")
            self._place_dense(f"{gemma.name}.{name}.dense", f"{module}/Dense_0")

    def _place_gemma_attention(self, gemma: Gemma, lora_scale: float | None) -> None:
        """Place the four attention projections of every layer, with their adapters."""
        attention = f"{gemma.name}.layers.{{}}.self_attn"
        query = f"{JAX_GEMMA}/layers/attn/q_einsum{gemma.suffix}"
        key_value = f"{JAX_GEMMA}/layers/attn/kv_einsum{gemma.suffix}"
        output = f"{JAX_GEMMA}/layers/attn/attn_vec_einsum{gemma.suffix}"
        self._require_heads(f"{key_value}/w", axis=-3, count=1)
        scale = self._attention_scale(gemma, query) if lora_scale is None else lora_scale

        adapter = self._take_adapter(f"{query}/lora", scale)
        self._place(f"{attention}.q_proj.weight", f"{query}/w", _per_head, adapter)
        adapter = self._take_adapter(f"{key_value}/lora", scale)
        for half, name in enumerate(("k_proj", "v_proj")):
            self._place(f"{attention}.{name}.weight", f"{key_value}/w", _per_head, adapter, half)
        # openpi sums over the heads after applying `a`, and then again over the heads of `b`.
        adapter = self._take_adapter(f"{output}/lora", scale, sums_heads=True)
        self._place(f"{attention}.o_proj.weight", f"{output}/w", _linear, adapter)

    def _place_gemma_mlp(self, gemma: Gemma) -> None:
        """Place the three MLP matrices of every layer, with their adapters."""
        mlp = f"{gemma.name}.layers.{{}}.mlp"
        gate_and_up = f"{JAX_GEMMA}/layers/mlp{gemma.suffix}/gating_einsum"
        down = f"{JAX_GEMMA}/layers/mlp{gemma.suffix}/linear"
        # openpi never scales the adapters of an MLP, whatever their alpha.
        adapter = self._take_adapter(f"{gate_and_up}_lora", scale=1.0)
        for half, name in enumerate(("gate_proj", "up_proj")):
            self._place(f"{mlp}.{name}.weight", gate_and_up, _linear, adapter, half)
        adapter = self._take_adapter(f"{down}_lora", scale=1.0)
        self._place(f"{mlp}.down_proj.weight", down, _linear, adapter)

    def _place_dense(self, name: str, module: str) -> None:
        self._place(f"{name}.weight", f"{module}/kernel", _linear)
        self._place(f"{name}.bias", f"{module}/bias")

    def _place_layer_norm(self, name: str, module: str) -> None:
        self._place(f"{name}.weight", f"{module}/scale")
        self._place(f"{name}.bias", f"{module}/bias")

    def _place(
        self,
        name: str,
        array_name: str,
        rearrange: Callable[[Tensor], Tensor] = torch.detach,
        adapter: Adapter | None = None,
        half: int | None = None,
    ) -> None:
        """Offer an array as the tensor `name`, if the checkpoint has it.

        A name with `{}` stands for one tensor per layer. `half` chooses one of the two matrices
        that an array holds for each layer.
        """
        array = self._arrays.get(array_name)
        if array is None:
            return  # the network reports any tensor that it needs and does not find
        self._unplaced.discard(array_name)
        positions = [range(array.shape[0])] if "{}" in name else []
        if half is not None:
            positions.append(range(half, half + 1))
        shape = rearrange(torch.empty(array.shape[len(positions) :], device="meta")).shape
        for index in itertools.product(*positions):
            tensor_name = name.format(*index)
            self._sources[tensor_name] = TensorSource(
                array=array, position=index, rearrange=rearrange, adapter=adapter
            )
            self._tensors[tensor_name] = StoredTensor(self._params, array.name, tuple(shape))

    def _take_adapter(self, prefix: str, scale: float, sums_heads: bool = False) -> Adapter | None:
        """Return the adapter whose factors are `prefix`_a and `prefix`_b, if both exist."""
        a_name = f"{prefix}_a"
        b_name = f"{prefix}_b"
        if a_name not in self._arrays or b_name not in self._arrays:
            return None
        self._unplaced -= {a_name, b_name}
        return Adapter(
            a=self._arrays[a_name], b=self._arrays[b_name], scale=scale, sums_heads=sums_heads
        )

    def _attention_scale(self, gemma: Gemma, module: str) -> float:
        """Return openpi's own alpha / rank, unless the rank shows that its code was changed."""
        factor = self._arrays.get(f"{module}/lora_a")
        if factor and factor.shape[-1] != gemma.lora_rank:
            raise InputError(
                f"The LoRA adapters have rank {factor.shape[-1]} where openpi's have "
                f"{gemma.lora_rank}, and the checkpoint does not record their alpha. In a card's "
                "[openpi] table, set lora_scales = [language model, action expert]. Each is alpha "
                '/ rank (alpha / √rank with rslora) of the "attn" LoRAConfig in the '
                "models/gemma.py that trained it."
            )
        return 1.0

    def _require_heads(self, array_name: str, axis: int, count: int) -> None:
        """Refuse another number of heads, which a rearranged tensor would no longer show."""
        array = self._arrays.get(array_name)
        if array and array.shape[axis] != count:
            raise InputError(
                f"{self.source}: {array_name} has {array.shape[axis]} heads, where pi0 and pi0.5 "
                f"have {count}. The checkpoint is a variant that vlatune cannot run faithfully."
            )


def _array_names(folder: CheckpointFolder) -> list[str]:
    return [_array_name(path) for path in orbax.array_paths(folder, PARAMS)]


def _array_name(path: tuple[str, ...]) -> str:
    """Join an array's keys, without the root and the final "value" that openpi's training adds."""
    return "/".join(path).removeprefix(f"{PARAMS}/").removesuffix("/value")


def _require_all_placed(source: str, unplaced: Collection[str]) -> None:
    """Refuse a checkpoint with arrays that the network would leave out."""
    if unplaced:
        raise InputError(
            f"{source} has {len(unplaced)} arrays that pi0 and pi0.5 have no place for, such as "
            f"{min(unplaced)}. The checkpoint is a variant that vlatune cannot run faithfully."
        )


def _merged(weight: Tensor, adapter: Adapter, index: tuple[int, ...]) -> Tensor:
    """Return `weight` [..., inputs, outputs] in float32, with the adapter's part `index` added."""
    a = adapter.a.read(*index).float()
    b = adapter.b.read(*index).float()
    if adapter.sums_heads:
        b = b.sum(dim=0, keepdim=True).expand_as(b)
    merged = weight.float()
    matrices = merged.view(-1, *merged.shape[-2:])
    matrices.baddbmm_(a.view(-1, *a.shape[-2:]), b.reshape(-1, *b.shape[-2:]), alpha=adapter.scale)
    return merged


def _join_leading_axes(array: Tensor) -> Tensor:
    """Rearrange [..., width] into [rows, width]."""
    return array.flatten(0, -2)


def _linear(kernel: Tensor) -> Tensor:
    """Rearrange [inputs, outputs], or [heads, head size, outputs], into [outputs, inputs]."""
    return _join_leading_axes(kernel).T


def _split_outputs(kernel: Tensor) -> Tensor:
    """Rearrange [inputs, heads, head size] into [outputs, inputs]."""
    return kernel.flatten(1).T


def _per_head(kernel: Tensor) -> Tensor:
    """Rearrange [heads, inputs, head size] into [outputs, inputs]."""
    return kernel.mT.flatten(0, 1)


def _outputs_first(kernel: Tensor) -> Tensor:
    """Rearrange a convolution's [height, width, inputs, outputs] as PyTorch orders it."""
    return kernel.permute(3, 2, 0, 1)
