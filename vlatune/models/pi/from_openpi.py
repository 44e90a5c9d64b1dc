"""pi0 and pi0.5 as openpi's PyTorch code saves them: weights, statistics, and nothing else."""

from collections.abc import Mapping
from typing import Any

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.pi.network import is_pi05
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.images import Letterbox
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla.recipe import PiProcessorConfig, name_cameras

SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
TOKENIZER = "google/paligemma-3b-pt-224"
EPS = 1e-6
IMAGE_SIZE, DEFAULT_S, DEFAULT_N = 224, 5, 10


def read(folder: CheckpointFolder, card: ModelCard) -> PiProcessorConfig:
    if not (facts := card.openpi) or not card.cameras:
        raise InputError(
            "It is an openpi PyTorch checkpoint, whose transforms live in openpi's Python config. "
            "State them in a card, with a [cameras] table and an [openpi] table (horizon, "
            "state_dim, action_dim, state_in_prompt, delta_actions): see docs/models.md."
        )
    card.allow("an openpi checkpoint", "cameras", "tokenizer", "openpi")
    if not set(facts.delta_actions) <= set(range(facts.action_dim)):
        raise InputError(f"The card's delta_actions must be indices below {facts.action_dim}.")
    adaptive = is_pi05(Weights(folder.name, Weights.files_in(folder)))
    quantiles = adaptive if facts.quantiles is None else facts.quantiles
    statistics = _statistics(folder, facts.assets)
    delta = sorted(set(facts.delta_actions))
    return PiProcessorConfig(
        family="pi0.5" if adaptive else "pi0",
        layout="openpi PyTorch",
        knobs={
            "H": (facts.horizon, "the card"),
            "s": (min(DEFAULT_S, facts.horizon), "openpi's LIBERO client"),
            "N": (DEFAULT_N, "openpi's default"),
        },
        cameras=name_cameras(SLOTS, card.cameras),
        view=Letterbox(IMAGE_SIZE, antialias=True),
        image_size=IMAGE_SIZE,
        state=_scaling(statistics, "state", facts.state_dim, quantiles),
        actions=_scaling(statistics, "actions", facts.action_dim, quantiles),
        action_steps=[AddState(delta, delta, facts.state_dim)] if delta else [],
        gripper=(),
        tokenizer=CheckpointFolder(card.tokenizer or TOKENIZER),
        prompt=PiPrompt(
            facts.max_tokens or (200 if adaptive else 48),
            facts.state_dim if facts.state_in_prompt else 0,
            tidy=True,
            newline=True,
        ),
    )


def _statistics(folder: CheckpointFolder, wanted: str | None) -> Mapping[str, Any]:
    assets = folder.path / "assets"
    found = sorted(str(path.parent.relative_to(assets)) for path in assets.rglob("norm_stats.json"))
    if not found:
        raise InputError("It has no assets/ID/norm_stats.json. Copy its assets folder there.")
    if wanted is None and len(found) > 1:
        raise InputError(
            f"Set `assets` in the card's [openpi] table to one of: {', '.join(found)}."
        )
    name = found[0] if wanted is None else match_choice("assets", wanted, found)
    return folder.json(f"assets/{name}/norm_stats.json")["norm_stats"]


def _scaling(statistics: Mapping[str, Any], key: str, size: int, quantiles: bool) -> Normalizer:
    names = ("q01", "q99") if quantiles else ("mean", "std")
    stored = [(statistics.get(key) or {}).get(name) or () for name in names]
    if min(map(len, stored)) < size:
        raise InputError(
            f"norm_stats.json lacks {' and '.join(names)} for {size} numbers of {key}."
        )
    first, second = (
        checked_statistic(values[:size]) for values in stored
    )  # older files are padded
    if quantiles:
        return Normalizer.between("q01 and q99", first, second - first + EPS)
    return Normalizer.standard(first, second + EPS)
