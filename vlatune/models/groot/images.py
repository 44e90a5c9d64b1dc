"""Works out how NVIDIA's own code prepared the frames for one of its GR00T N1.7 checkpoints.

NVIDIA's release of April 2026 pads every frame to a square (a letterbox), whatever the
`letter_box_transform` that it saves. Later releases honor that flag. So a saved false can mean
either, and the user's model card must decide wherever the frames are not square already.

NVIDIA's code crops in one of two ways, by whether it uses the image library albumentations.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.models.groot.config import read_image_transform
from vlatune.models.transforms.images import CenterCrop, pad_to_square, resize_bytes, to_device

# The defaults of NVIDIA's processor, for a file that leaves these keys out.
NVIDIA_DEFAULTS = {"shortest_image_edge": 256, "crop_fraction": 0.95}
# lerobot puts these in the place of null sizes, and vlatune 0.1.0 did the same.
LEROBOT_FALLBACK = {
    "image_target_size": (256, 256),
    "image_crop_size": (230, 230),
    "shortest_image_edge": None,
    "crop_fraction": None,
}
# The April release writes this key in every processor_config.json. It was later removed.
APRIL_PROCESSOR_KEY = "use_mean_std"
# Only releases that honor the flag write these keys in config.json.
LATER_CONFIG_KEYS = ("strict_vl_padding_mask", "strict_action_padding_mask")

LETTERBOX_ADVICE = (
    "Set `letterbox` in a card. To find its value, open "
    "gr00t/model/gr00t_n1d7/image_augmentations.py in the Isaac-GR00T that trained the checkpoint. "
    "If that file never mentions letter_box_transform, as in the release of April 2026, it always "
    "pads: set letterbox = true. Otherwise set letterbox = false, which is also how NVIDIA's "
    "current code runs NVIDIA's own checkpoints."
)


@dataclass(frozen=True)
class FixedCrop:
    """NVIDIA's image transform without albumentations: resize, crop, and resize back."""

    target: tuple[int, int]  # the height and width before and after the crop
    crop: tuple[int, int]
    letterbox: bool  # pad the frame to a square first

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        images = to_device(frames, device)
        if self.letterbox:
            images = pad_to_square(images, max(images.shape[2:]))
        images = resize_bytes(images, self.target, "bilinear")
        height, width = self.crop
        # torchvision rounds the offset, where a floor would be one pixel off for some sizes.
        top = round((self.target[0] - height) / 2)
        left = round((self.target[1] - width) / 2)
        cropped = images[:, :, top : top + height, left : left + width]
        return resize_bytes(cropped, self.target, "bilinear")


class ImageProcessing(NamedTuple):
    """A checkpoint's image transform, and how it differs from the one in vlatune 0.1.0."""

    resize: CenterCrop | FixedCrop
    is_letterbox_unknown: bool  # if so, `resize` is right only for square frames
    corrections: Mapping[str, str]  # each difference in words, by a short name
    non_square_corrections: Mapping[str, str]  # those that leave square frames alone


def read_native_images(
    settings: Mapping[str, Any], config: Mapping[str, Any], card_letterbox: bool | None
) -> ImageProcessing:
    """Read the image transform from processor_config.json's `settings` and from config.json."""
    letterbox = card_letterbox
    if letterbox is None:
        letterbox = _letterbox_from_files(settings, config)

    corrections = {}
    resize: CenterCrop | FixedCrop
    if settings.get("use_albumentations"):
        resize = _area_crop({**NVIDIA_DEFAULTS, **settings}, bool(letterbox))
        has_sizes = bool(settings.get("image_target_size"))
        old = read_image_transform(settings if has_sizes else {**settings, **LEROBOT_FALLBACK})
        if (old.edge, old.fraction) != (resize.edge, resize.fraction):  # as vlatune 0.1.0 read it
            corrections["crop_fraction"] = (
                f"it now resizes frames to {resize.edge} pixels and keeps {resize.fraction:.3g} of "
                f"each side, as NVIDIA's code does, and not {old.edge} and {old.fraction:.3g}"
            )
    else:
        resize = _fixed_crop(settings, bool(letterbox))
        corrections["image_crop_size"] = (
            "it now resizes frames bilinearly and crops them to image_crop_size, as NVIDIA's code "
            "does without albumentations"
        )

    non_square_corrections = {}
    if letterbox is None:
        non_square_corrections["letterbox"] = (
            "it used to assume that frames were not padded to a square in training, which the "
            "files do not tell, and now needs `letterbox` in a card"
        )
    elif letterbox != bool(settings.get("letter_box_transform")):
        non_square_corrections["letterbox"] = (
            "it now pads frames to a square or not by the card's `letterbox`, and no longer by "
            "letter_box_transform"
        )
    return ImageProcessing(
        resize=resize,
        is_letterbox_unknown=letterbox is None,
        corrections=corrections,
        non_square_corrections=non_square_corrections,
    )


def require_square_frames(images: Mapping[str, Array], cameras: tuple[str, ...]) -> None:
    """Refuse frames [B, height, width, 3] on which an unknown letterbox would make a difference."""
    for camera in cameras:
        _, height, width, _ = images[camera].shape
        if height != width:
            raise InputError(
                f"The camera {camera!r} is {height} by {width}, and this GR00T's files do not tell "
                f"whether frames were padded to a square in training. {LETTERBOX_ADVICE}"
            )


def _letterbox_from_files(settings: Mapping[str, Any], config: Mapping[str, Any]) -> bool | None:
    """Return whether frames were padded to a square in training, or None if the files cannot tell.

    config.json's own letter_box_transform tells nothing, since a fine-tune inherits it.
    """
    if settings.get("letter_box_transform"):
        return True
    is_later = any(key in config for key in LATER_CONFIG_KEYS)
    may_be_from_april = APRIL_PROCESSOR_KEY in settings and not is_later
    return None if may_be_from_april else False


def _area_crop(settings: Mapping[str, Any], letterbox: bool) -> CenterCrop:
    """Build the transform with albumentations, in which the two sizes are only fallbacks."""
    edge = settings["shortest_image_edge"] or _size(settings, "image_target_size")[0]
    fraction = settings["crop_fraction"]
    if fraction is None:
        fraction = _size(settings, "image_crop_size")[0] / _size(settings, "image_target_size")[0]
    if not isinstance(edge, int) or not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise InputError(
            f"processor_config.json resizes frames to {edge!r:.20} pixels and keeps "
            f"{fraction!r:.20} of each side, which is impossible. Restore the file."
        )
    has_target = bool(settings.get("image_target_size"))
    return CenterCrop(
        target=_size(settings, "image_target_size") if has_target else (256, 256),  # not used
        edge=edge,
        fraction=fraction,
        letterbox=letterbox,
        by_area=True,
    )


def _fixed_crop(settings: Mapping[str, Any], letterbox: bool) -> FixedCrop:
    """Build the transform without albumentations, which ignores crop_fraction."""
    target = _size(settings, "image_target_size")
    crop = _size(settings, "image_crop_size")
    if crop[0] > target[0] or crop[1] > target[1]:
        raise InputError(
            "processor_config.json's image_crop_size is larger than its image_target_size, on "
            "which NVIDIA's code cannot train. Restore the file."
        )
    return FixedCrop(target, crop, letterbox)


def _size(settings: Mapping[str, Any], key: str) -> tuple[int, int]:
    """Return a (height, width) that the transform cannot do without."""
    match settings.get(key):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case value:
            raise InputError(
                f"processor_config.json has {value!r:.40} as {key}, and its other image settings "
                "need a height and a width there. Restore the file."
            )
