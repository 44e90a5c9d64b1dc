"""From anything that `--model` takes to a policy."""

import dataclasses
import os
from pathlib import Path

import torch

from vlatune.addresses import is_server, without_secrets
from vlatune.backends.base import Backend
from vlatune.backends.flow import FlowBackend
from vlatune.backends.placement import dtype_name, pick_device, pick_dtype
from vlatune.config import path_to_str, shipped_files
from vlatune.errors import InputError, describe_error, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder, is_hub_id
from vlatune.models.onnx import backend
from vlatune.models.pretrained import load_pretrained, require_extra
from vlatune.models.remote import connect
from vlatune.models.small.backend import MANIFEST, TrainedPolicy
from vlatune.plugins import absolute_code_ref, import_class, is_code_ref
from vlatune.spec import PolicySpec


def load(
    model: str | os.PathLike[str] | Backend = "pusht",
    device: str | torch.device | None = None,
    dtype: str | None = None,
    *,
    env: str | None = None,
) -> Backend:
    """The policy named by a card, a checkpoint folder, a hub id, `file.py:Name` or a server.

    `env` matters only to a card that has a checkpoint for each environment.
    """
    wanted_device = None if device is None else pick_device(device)
    wanted_dtype = None if dtype is None else pick_dtype(dtype)
    if isinstance(model, Backend):
        return _checked_own(model, wanted_device, wanted_dtype)
    name = path_to_str(model).strip()
    if is_server(name):
        return connect(name, None)
    name = without_secrets(name)  # a mistyped address must not reach a message whole
    if is_code_ref(name):
        return _checked_own(_construct(name), wanted_device, wanted_dtype)
    card = _find_card(name)
    checkpoint = card.checkpoint_for(env)
    if is_hub_id(checkpoint):
        require_extra()  # before anything downloads
    elif card.revision and Path(checkpoint).is_dir():
        raise InputError(f"{name}: a revision is for a hub id, and {checkpoint} is a folder.")
    folder = CheckpointFolder(checkpoint, card.revision)
    policy: Backend
    if folder.has(backend.MANIFEST):
        card.allow("an export")
        policy = backend.load_exported(folder, wanted_device, wanted_dtype)
    elif folder.has(MANIFEST):
        card.allow("a policy from vlatune train")
        policy = TrainedPolicy(folder, wanted_device, wanted_dtype)
    else:
        policy = load_pretrained(folder, card, wanted_device, wanted_dtype)
    stated = card.spec_fields()
    try:
        policy.spec = dataclasses.replace(policy.spec, **stated)
    except InputError as error:
        raise InputError(f"{name} does not fit its checkpoint: {error}") from None
    policy.origins = {**policy.origins, **dict.fromkeys(stated.keys() & {"s", "N"}, "the card")}
    return policy


def absolute_model_ref(model: str) -> str:
    """The same model's name, whatever the working folder."""
    is_path = model not in shipped_files("backends") and Path(model).expanduser().exists()
    return str(Path(model).expanduser().absolute()) if is_path else absolute_code_ref(model)


def _find_card(name: str) -> ModelCard:
    cards, path = shipped_files("backends"), Path(name).expanduser()
    if name in cards:  # `./name` reaches a folder of the same name
        return ModelCard.read(cards[name])
    if name and path.is_dir():
        return ModelCard(checkpoint=str(path))
    if path.suffix.lower() == ".toml":
        return ModelCard.read(path)
    if path.suffix == ".py":
        raise InputError(f"Name the class in the file too, as in {name}:Policy.")
    if "/" in name:
        return ModelCard(checkpoint=name)
    others = "; or give a card file, a checkpoint folder, a hub id or file.py:Name"
    return ModelCard.read(cards[match_choice("model", name, cards, others)])


def _construct(name: str) -> Backend:
    cls = import_class(name, FlowBackend)
    try:
        return cls()
    except Exception as error:
        raise InputError(f"Constructing {name} failed with {describe_error(error)}") from error


def _checked_own(
    policy: Backend, device: torch.device | None, dtype: torch.dtype | None
) -> Backend:
    """A user's class places its own tensors, so a request for another placement cannot be met."""
    name = type(policy).__name__
    if not isinstance(getattr(policy, "spec", None), PolicySpec):
        raise InputError(f"{name} needs `spec = vlatune.PolicySpec(horizon, action_dim, s, N)`.")
    if device is not None and device.type != torch.device(policy.device).type:
        raise InputError(
            f"{name} runs on {policy.device}. For {device}, put its weights there and set its "
            "`device` attribute."
        )
    if dtype not in (None, policy.dtype):
        raise InputError(
            f"{name} runs in {dtype_name(policy.dtype)}. For another type, convert its weights "
            "and set its `dtype` attribute."
        )
    return policy
