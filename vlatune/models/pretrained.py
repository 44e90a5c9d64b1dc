"""From a folder of pi0, pi0.5, GR00T or Diffusion Policy files to a policy."""

import torch
from packaging.version import Version

from vlatune.backends.base import Backend
from vlatune.backends.placement import vla_dtype
from vlatune.errors import InputError
from vlatune.models.checkpoints import lora
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.detect import detect
from vlatune.models.diffusion_policy.backend import LerobotDiffusion
from vlatune.models.groot import checkpoint
from vlatune.models.groot.network import GrootNetwork
from vlatune.models.groot.processor import GrootBackend
from vlatune.models.pi import from_lerobot, from_openpi
from vlatune.models.pi.network import PiNetwork
from vlatune.models.pi.processor import PiBackend
from vlatune.models.vla.acceleration import accelerate
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.recipe import GrootProcessorConfig, PiProcessorConfig
from vlatune.plugins import installed_version, missing_extra_error

OLDEST_TRANSFORMERS = Version("5.4")


def require_extra() -> None:
    """Only tokenizers and configs come from transformers, so any recent version will do."""
    found = installed_version("transformers")
    if not found[0].isdigit() or Version(found) < OLDEST_TRANSFORMERS:
        raise missing_extra_error(
            f"pi0, pi0.5 and GR00T need transformers {OLDEST_TRANSFORMERS} or later "
            f"(found: {found})",
            "vla",
        )


def load_pretrained(
    folder: CheckpointFolder,
    card: ModelCard,
    device: torch.device | None,
    dtype: torch.dtype | None,
) -> Backend:
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if not folder.has(lora.CONFIG) and (found := detect(folder))[0] == "lerobot diffusion":
            if dtype not in (None, torch.float32):
                raise InputError("A Diffusion Policy runs in fp32. Leave out --dtype.")
            return LerobotDiffusion(folder, found[1], card, device)
        dtype = vla_dtype(device, dtype)
        base = _lora_base(folder, card) if folder.has(lora.CONFIG) else None
        if base is not None:
            card = ModelCard.parse(card.model_dump(exclude={"base"}, exclude_unset=True))
        recipe = _read_recipe(folder if base is None or folder.has("config.json") else base, card)
        if base is None:
            weights, sources = Weights(folder.name, Weights.files_in(folder)), [folder]
        else:
            weights, sources = lora.MergedWeights(base, folder), [folder, base]
        loader = LayerLoader.at_precision(weights, device, dtype)
        policy: VlaBackend
        if isinstance(recipe, PiProcessorConfig):
            horizon, periods = recipe.knobs["H"][0], recipe.periods
            policy = PiBackend(recipe, lambda: PiNetwork(loader, horizon, periods), sources)
        else:
            shape = recipe.shape
            policy = GrootBackend(recipe, lambda: GrootNetwork(loader, shape), sources)
    except InputError as error:
        if str(error).startswith((folder.name, "pi0")):
            raise
        raise InputError(f"{folder.name}: {error}") from error
    accelerate(policy)
    return policy


def _read_recipe(
    folder: CheckpointFolder, card: ModelCard
) -> PiProcessorConfig | GrootProcessorConfig:
    layout, config = detect(folder)
    require_extra()
    if layout == "openpi":
        return from_openpi.read(folder, card)
    if layout == "lerobot pi":
        return from_lerobot.read(folder, config, card)
    return (checkpoint.read_native if layout == "native groot" else checkpoint.read_lerobot)(
        folder, config, card
    )


def _lora_base(adapter: CheckpointFolder, card: ModelCard) -> CheckpointFolder:
    config = lora.read_config(adapter)
    if card.base:
        return CheckpointFolder(card.base)
    try:
        return adapter.beside(
            config.get("base_model_name_or_path") or "(none)", config.get("revision")
        )
    except InputError as error:
        raise InputError(
            f"It is a LoRA adapter, and needs its base. {error} "
            "If the base has moved, name it with `base` in a card."
        ) from error
