"""openpi's training configs by name, so that a user need not copy their settings into a card.

A card is the user's TOML file about a model. An image slot is one of the model's three image
inputs. The values are those of src/openpi/training/config.py at openpi's commit 15a9616.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlatune.actions import LIBERO_ACTIONS
from vlatune.errors import InputError, match_choice

RELEASES = "gs://openpi-assets/checkpoints"
# Configs whose actions are text tokens, and not the result of a flow.
AUTOREGRESSIVE_PREFIXES = ("pi0_fast", "paligemma_fast", "paligemma_binning", "paligemma_vq")


@dataclass(frozen=True, kw_only=True)
class Robot:
    """A robot as openpi's transforms and its example client see it."""

    state_dim: int
    action_dim: int
    cameras: Mapping[str, str]  # the client's camera for each image slot that is in use
    s: int  # the actions that the client executes from each chunk
    client: str  # the client's name, for `vlatune check`
    card_keys: Mapping[str, Any]  # what a card would say about its actions and its environment


@dataclass(frozen=True, kw_only=True)
class Preset:
    """An openpi training config. docs/openpi.md explains the fields that are also a card's keys."""

    robot: Robot
    assets: str  # the subfolder of assets/ that holds the statistics
    is_pi05: bool = False
    horizon: int = 50  # the actions in a chunk
    state_in_prompt: bool = False
    delta_actions: tuple[int, ...] = ()  # the action numbers that are offsets from the state
    adapt_to_pi: bool = False  # whether ALOHA's joints and grippers are converted to pi's units
    max_tokens: int | None = None
    prompt: str | None = None
    reset_pose: tuple[float, ...] | None = None


LIBERO = Robot(
    state_dim=8,
    action_dim=7,
    cameras={"base_0_rgb": "image", "left_wrist_0_rgb": "wrist_image"},
    s=5,
    client="LIBERO",
    card_keys={
        "env": "libero:long",
        "action_meaning": LIBERO_ACTIONS,
        "action_kind": "delta",
        "rate_hz": 20,
        "gripper": (6,),
    },
)
DROID = Robot(
    state_dim=8,
    action_dim=8,
    cameras={"base_0_rgb": "exterior_image_1_left", "left_wrist_0_rgb": "wrist_image_left"},
    s=8,
    client="DROID",
    card_keys={
        "action_meaning": (
            "7 joint velocities as fractions of the limit, then gripper (0 open, 1 closed)"
        ),
        "action_kind": "delta",
        "rate_hz": 15,
        "gripper": (7,),
    },
)
DROID_BY_POSITION = replace(
    DROID,
    card_keys={
        **DROID.card_keys,
        "action_meaning": "7 joint positions, then gripper (0 open, 1 closed)",
        "action_kind": "position",
    },
)
ALOHA = Robot(
    state_dim=14,
    action_dim=14,
    cameras={
        "base_0_rgb": "cam_high",
        "left_wrist_0_rgb": "cam_left_wrist",
        "right_wrist_0_rgb": "cam_right_wrist",
    },
    s=25,
    client="ALOHA",
    card_keys={
        "action_meaning": (
            "target joint positions: left arm, left gripper, right arm, right gripper (1 open)"
        ),
        "action_kind": "position",
        "rate_hz": 50,
        "gripper": (6, 13),
    },
)
SIMULATED_ALOHA = replace(ALOHA, cameras={"base_0_rgb": "cam_high"}, s=10, client="ALOHA sim")

_LIBERO = Preset(robot=LIBERO, assets="physical-intelligence/libero")
_PI0_LIBERO = replace(_LIBERO, delta_actions=tuple(range(6)))
_DROID = Preset(robot=DROID, assets="droid", horizon=10)
_DROID_BY_POSITION = replace(_DROID, robot=DROID_BY_POSITION, delta_actions=tuple(range(7)))
_ALOHA = Preset(
    robot=ALOHA, assets="trossen", delta_actions=(*range(6), *range(7, 13)), adapt_to_pi=True
)
_ALOHA_WITH_RESET = replace(_ALOHA, reset_pose=(0.0, -1.5, 1.5, 0.0, 0.0, 0.0))


def _pi05(preset: Preset, **changes: Any) -> Preset:
    """Return the preset for pi0.5, which by default reads the state in its prompt."""
    return replace(preset, is_pi05=True, state_in_prompt=True, **changes)


PRESETS = {
    "pi0_libero": _PI0_LIBERO,
    "pi0_libero_low_mem_finetune": _PI0_LIBERO,
    "pi05_libero": replace(_LIBERO, is_pi05=True, horizon=10),
    "pi0_droid": _DROID,
    "pi05_droid": _pi05(_DROID, horizon=15),
    "pi05_droid_finetune": _pi05(_DROID, horizon=16),
    "pi05_full_droid_finetune": _pi05(_DROID_BY_POSITION, horizon=16),
    "pi0_droid_jointpos_polaris": replace(_DROID_BY_POSITION, max_tokens=100),
    "pi0_droid_jointpos_100k_polaris": replace(_DROID_BY_POSITION, max_tokens=100),
    "pi05_droid_jointpos_polaris": _pi05(_DROID_BY_POSITION, horizon=15),
    "paligemma_diffusion_droid": _DROID,
    "pi0_aloha": _ALOHA_WITH_RESET,
    "pi05_aloha": _pi05(_ALOHA_WITH_RESET),
    "pi0_aloha_towel": replace(_ALOHA_WITH_RESET, prompt="fold the towel"),
    "pi0_aloha_tupperware": replace(
        _ALOHA_WITH_RESET, prompt="open the tupperware and put the food on the plate"
    ),
    "pi0_aloha_pen_uncap": replace(_ALOHA, prompt="uncap the pen"),
    "pi05_aloha_pen_uncap": _pi05(_ALOHA, prompt="uncap the pen"),
    "pi0_aloha_sim": Preset(
        robot=SIMULATED_ALOHA,
        assets="lerobot/aloha_sim_transfer_cube_human",
        adapt_to_pi=True,
        prompt="Transfer cube",
    ),
}
# The folder under RELEASES of each config that has published weights.
RELEASED = {
    "pi0_libero": "pi0_libero",
    "pi05_libero": "pi05_libero",
    "pi0_droid": "pi0_droid",
    "pi05_droid": "pi05_droid",
    "pi0_droid_jointpos_polaris": "polaris/pi0_droid_jointpos_polaris",
    "pi0_droid_jointpos_100k_polaris": "polaris/pi0_droid_jointpos_100k_polaris",
    "pi05_droid_jointpos_polaris": "polaris/pi05_droid_jointpos_polaris",
    "paligemma_diffusion_droid": "roboarena/paligemma_diffusion_droid",
    "pi0_aloha": "pi0_base",
    "pi05_aloha": "pi05_base",
    "pi0_aloha_towel": "pi0_aloha_towel",
    "pi0_aloha_tupperware": "pi0_aloha_tupperware",
    "pi0_aloha_pen_uncap": "pi0_aloha_pen_uncap",
    "pi0_aloha_sim": "pi0_aloha_sim",
}


def is_config_name(name: str) -> bool:
    """Return whether `name` is one of openpi's configs, even one that vlatune refuses."""
    return name in PRESETS or name.startswith(AUTOREGRESSIVE_PREFIXES)


def match_config(name: str) -> str:
    """Return the key of PRESETS that `name` means, or raise an InputError."""
    if name.startswith(AUTOREGRESSIVE_PREFIXES):
        raise autoregressive_error(f"openpi's config {name}")
    hint = "; or, for a config of your own, name the one it copies and add the keys that differ"
    return match_choice("openpi config", name, PRESETS, hint)


def released_address(name: str) -> str:
    """Return the address of the weights that openpi publishes for the config `name`."""
    config = match_config(name)
    if config not in RELEASED:
        raise InputError(
            f"openpi publishes no weights for its config {config}. Give the folder of your own "
            f"fine-tune, such as checkpoints/{config}/EXPERIMENT/STEP."
        )
    return f"{RELEASES}/{RELEASED[config]}"


def config_in_path(folder: Path) -> str | None:
    """Return the config that a checkpoint's path names, if any.

    openpi names a released folder after its config, and trains into CONFIG/EXPERIMENT/STEP.
    """
    for path in (folder.resolve(), folder.absolute()):  # either may have lost the name to a link
        name = path.parent.parent.name if path.name.isdigit() else path.name
        if name in PRESETS:
            return name
    return None


def is_released(folder: Path) -> bool:
    """Return whether a checkpoint's folder has the name of one that openpi publishes."""
    return any(folder.resolve().name == Path(release).name for release in RELEASED.values())


def autoregressive_error(subject: str) -> InputError:
    """Return the refusal of pi0-FAST and its like. `subject` begins the sentence."""
    return InputError(
        f"{subject} is a pi0-FAST model, which writes its actions as text tokens, one at a time. "
        "Such a model has no flow to solve, and vlatune does not run it. To tune its s, serve it "
        "with openpi and give --model ws://HOST:PORT."
    )
