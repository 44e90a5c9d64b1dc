"""Read the processing of a pi0 or pi0.5 checkpoint that openpi saved.

Such a checkpoint holds only weights and statistics, so a card must state the rest.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.pi.network import is_pi05
from vlatune.models.pi.processor import PiProcessorConfig
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.images import Letterbox
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla.processor_config import Default, name_cameras

CAMERA_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
TOKENIZER = "google/paligemma-3b-pt-224"
EPS = 1e-6  # openpi adds this to every range and standard deviation
IMAGE_SIZE = 224
DEFAULT_S = 5
DEFAULT_N = 10
PI0_MAX_TOKENS = 48
PI05_MAX_TOKENS = 200


def read(
    folder: CheckpointFolder, card: ModelCard, open_weights: Callable[[], Weights]
) -> PiProcessorConfig:
    """Read the card's [openpi] table and the statistics. The weights tell pi0.5 from pi0."""
    openpi = card.openpi
    if not openpi or not card.cameras:
        raise InputError(
            "This is an openpi PyTorch checkpoint, whose transforms live in openpi's Python "
            "config. State them in a card, with a [cameras] table and an [openpi] table (horizon, "
            "state_dim, action_dim, state_in_prompt, delta_actions): see docs/models.md."
        )
    card.require_only_keys("an openpi checkpoint", "cameras", "tokenizer", "openpi")
    delta_indices = sorted(set(openpi.delta_actions))
    if any(index >= openpi.action_dim for index in delta_indices):
        raise InputError(f"The card's delta_actions must be indices below {openpi.action_dim}.")
    action_transforms = []
    if delta_indices:
        action_transforms.append(AddState(delta_indices, delta_indices, openpi.state_dim))

    pi05 = is_pi05(open_weights())
    use_quantiles = pi05 if openpi.quantiles is None else openpi.quantiles
    statistics = _read_statistics(folder, openpi.assets)
    return PiProcessorConfig(
        family="pi0.5" if pi05 else "pi0",
        layout="openpi PyTorch",
        defaults={
            "H": Default(openpi.horizon, "the card"),
            "s": Default(min(DEFAULT_S, openpi.horizon), "openpi's LIBERO client"),
            "N": Default(DEFAULT_N, "openpi's default"),
        },
        cameras=name_cameras(CAMERA_SLOTS, card.cameras),
        resize=Letterbox(IMAGE_SIZE, antialias=True),
        image_size=IMAGE_SIZE,
        state_normalizer=_normalizer(statistics, "state", openpi.state_dim, use_quantiles),
        action_normalizer=_normalizer(statistics, "actions", openpi.action_dim, use_quantiles),
        action_transforms=action_transforms,
        gripper=(),
        tokenizer_folder=CheckpointFolder(card.tokenizer or TOKENIZER),
        prompt=PiPrompt(
            max_tokens=openpi.max_tokens or (PI05_MAX_TOKENS if pi05 else PI0_MAX_TOKENS),
            state_numbers=openpi.state_dim if openpi.state_in_prompt else 0,
            tidy=True,
            newline=True,
        ),
    )


def _read_statistics(folder: CheckpointFolder, asset_id: str | None) -> Mapping[str, Any]:
    """Read assets/ID/norm_stats.json. `asset_id` may be None if there is only one."""
    assets = folder.path / "assets"
    ids = sorted(str(path.parent.relative_to(assets)) for path in assets.rglob("norm_stats.json"))
    if not ids:
        raise InputError(
            "The checkpoint has no assets/ID/norm_stats.json. Copy its assets folder there."
        )
    if asset_id is None and len(ids) > 1:
        raise InputError(f"Set `assets` in the card's [openpi] table to one of: {', '.join(ids)}.")
    chosen = ids[0] if asset_id is None else match_choice("assets", asset_id, ids)
    return folder.json(f"assets/{chosen}/norm_stats.json")["norm_stats"]


def _normalizer(
    statistics: Mapping[str, Any], key: str, size: int, use_quantiles: bool
) -> Normalizer:
    """Return the normalizer of `key`, which is "state" or "actions"."""
    names = ("q01", "q99") if use_quantiles else ("mean", "std")
    by_name = statistics.get(key) or {}
    if any(len(by_name.get(name) or ()) < size for name in names):
        raise InputError(
            f"norm_stats.json lacks {' and '.join(names)} for {size} numbers of {key}."
        )
    # Older files are padded beyond the robot's size.
    values = {name: checked_statistic(by_name[name][:size]) for name in names}
    if use_quantiles:
        return Normalizer.between("q01 and q99", values["q01"], values["q99"] - values["q01"] + EPS)
    return Normalizer.standard(values["mean"], values["std"] + EPS)
