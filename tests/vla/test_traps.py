"""What stock lerobot lets pass in silence, and checkpoints that vlatune cannot run."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from observations import observation

import vlatune
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.pi.family import PiFamily

FAMILIES = ["pi0 relative", "pi05 relative", "groot lerobot new robot"]
BEFORE = "policy_preprocessor.json"


def refused(model, message):
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(model, "cpu")


def without(pattern):
    return lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_missing_or_truncated_weights_file(name, copy_of):
    copy = copy_of(name)
    weights = copy.path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    refused(copy.path, "Cannot read .*model.safetensors")
    weights.unlink()
    refused(copy.path, "has no model.safetensors")
    (copy.path / "pytorch_model.bin").touch()
    refused(copy.path, "pytorch_model.bin is a pickle")


def test_a_missing_shard(copy_of):
    copy = copy_of("groot libero")
    next(copy.path.glob("model-00002*")).unlink()
    refused(copy.path, "has no model-00002")


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tensor_is_either_required_or_has_no_effect(name, checkpoint, copy_of, stock):
    from safetensors.torch import load_file

    whole, copy = vlatune.load(checkpoint(name), "cpu"), copy_of(name)
    obs = vlatune.Observation(**observation(whole.spec.cameras, size=(64, 64), rows=1))
    noise = np.ones((1, *whole.spec.noise_shape))
    tensors = load_file(checkpoint(name) / "model.safetensors")
    # Without its table of words, a checkpoint is one whose table was saved as the tied head.
    tensors = without(r"paligemma\.lm_head")(tensors)
    one_of_each_kind = {re.sub(r"\d+", "", key): key for key in sorted(tensors)}.values()
    missed = 0
    for key in one_of_each_kind:
        copy.edit_tensors(lambda _, key=key: {k: v for k, v in tensors.items() if k != key})
        try:
            policy = vlatune.load(copy.path, "cpu")
        except vlatune.InputError as error:
            assert "lacks the tensor" in str(error)
            missed += 1
        else:
            assert np.array_equal(
                policy.sample(obs, 1, noise=noise), whole.sample(obs, 1, noise=noise)
            ), key
    assert missed > 30


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t | {"model.action_out_proj.bias": torch.zeros(1)},
            r"action_out_proj.bias has the shape \[1\]",
        ),
        (
            lambda t: t | {"model.force_proj.weight": torch.zeros(1)},
            "no place for, such as force_proj",
        ),
        (without(r"expert\.model\.layers\.2\."), "3 language layers and 2 expert layers"),
        (without(r"encoder\.layers\.0\."), "lacks the tensor"),
    ],
)
def test_a_misshapen_extra_or_missing_layer(change, message, copy_of):
    copy = copy_of("pi05 relative")
    copy.edit_tensors(change)
    refused(copy.path, message)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("pi05 relative", r"layers\.2\."), ("groot lerobot new robot", r"(layers|blocks)\.[2-9]\.")],
)
def test_a_checkpoint_cut_down_to_two_layers_runs(name, layers, copy_of, stock):
    copy = copy_of(name)
    copy.edit_tensors(without(layers))
    policy = vlatune.load(copy.path, "cpu")
    assert policy.sample(vlatune.Observation(**observation(policy.spec.cameras)), 1).shape[0] == 3


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("stage", "feature"), [("pre", "observation.state"), ("post", "action")])
def test_missing_statistics(name, stage, feature, copy_of):
    copy = copy_of(name)
    (file,) = copy.path.glob(f"policy_{stage}processor*.safetensors")
    copy.edit_tensors(without(f"^{feature}"), file.name)
    refused(copy.path, f"lacks the statistics {feature}")
    file.unlink()
    refused(copy.path, f"has no {file.name}")


def test_missing_native_statistics(copy_of):
    copy = copy_of("groot libero")
    copy.edit("statistics.json", lambda content: content["libero_sim"]["action"].pop("yaw"))
    refused(copy.path, "lacks the statistics q01 and q99 of action yaw")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda steps: steps.insert(1, {"class": "evil.Step", "config": {}}),
            "cannot run: evil.Step",
        ),
        (
            lambda steps: steps.insert(1, {"registry_name": "image_crop_resize_processor"}),
            "cannot run: image_crop",
        ),
        (lambda steps: steps.append(steps.pop(3)), "in an order"),
        (lambda steps: steps.pop(3), "lacks the step normalizer_processor"),
        (lambda steps: steps.pop(2), "disagree on whether its actions are relative"),
        (
            lambda steps: steps[3]["config"]["norm_map"].update(VISUAL="MEAN_STD"),
            "normalizes its images",
        ),
        (lambda steps: steps[3].update(state_file="../secret"), "lies outside it"),
    ],
)
def test_a_processor_step_is_never_skipped(change, message, copy_of):
    copy = copy_of("pi05 relative")
    copy.edit(BEFORE, lambda content: change(content["steps"]))
    # Ask the family itself, since the registry hands what it declines to lerobot's classes.
    with pytest.raises(vlatune.InputError, match=message):
        PiFamily().read_config(CheckpointFolder(str(copy.path)), ModelCard(checkpoint="copy"))


def test_a_step_that_names_a_class_is_never_imported(copy_of, builder):
    copy = copy_of("pi05 relative")
    copy.edit(BEFORE, lambda content: content["steps"].insert(1, {"class": "own.Step"}))
    Path("own.py").write_text("open('ran', 'w')")
    with builder.tiny_pi(), mock.patch("sys.path", [".", *sys.path]):
        refused(copy.path, "cannot run: own.Step")
    assert not Path("ran").exists()


def test_a_tokenizers_own_code_is_never_run(copy_of):
    copy = copy_of("pi0 relative")
    (copy.path / "tokenizer/own.py").write_text("open('ran', 'w')")
    own = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    copy.edit("tokenizer/tokenizer_config.json", lambda content: content.update(own))
    copy.edit(
        BEFORE, lambda content: content["steps"][3]["config"].update(tokenizer_name="tokenizer")
    )
    refused(copy.path, "Cannot load the tokenizer")
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", FAMILIES)
def test_bad_observations(name, checkpoint, stock):
    policy = vlatune.load(checkpoint(name), "cpu")
    good = observation(policy.spec.cameras, size=(64, 64))
    (first, frames), (second, _) = good["images"].items()
    for change, message in [
        ({"images": {first: frames}}, f"needs the camera '{second}'"),
        (
            {"images": {first: frames, f"{second}_": frames}},
            f"needs the camera '{second}'.*{second}_",
        ),
        ({"images": {first: frames, second: frames / 255}}, "must be uint8"),
        ({"state": good["state"][:, :7]}, "state of 8 numbers, not 7"),
        ({"state": good["state"] * np.nan}, "NaN"),
        ({"prompt": None}, "needs an instruction"),
        ({"prompt": ["wipe", " ", "wipe"]}, "needs an instruction"),
        ({"prompt": ["wipe", "wipe", "wipe it " * 300]}, "tokens, over this model's limit"),
        ({"prompt": ["wipe", "wipe", "a" * 10**7]}, "characters, over this model's limit"),
    ]:
        with pytest.raises(vlatune.InputError, match=message):
            policy.sample(vlatune.Observation(**good | change))
    for prompt in (["a", "!", "é"], np.array(["a", "!", "é"])):
        assert np.isfinite(policy.sample(vlatune.Observation(**good | {"prompt": prompt}), 1)).all()


def test_a_prompt_cannot_pose_as_an_image(checkpoint, stock):
    policy = vlatune.load(checkpoint("groot droid"), "cpu")
    fields = observation(policy.spec.cameras, 17, rows=1) | {"prompt": ["<|image_pad|>"]}
    with pytest.raises(vlatune.InputError, match="reserves for its images"):
        policy.sample(vlatune.Observation(**fields))


def test_a_card_renames_cameras_and_empties_slots(checkpoint, stock):
    Path("card.toml").write_text(
        f"checkpoint = '{checkpoint('pi0 relative')}'\n[cameras]\nimage2 = 'hand'"
    )
    fields, noise = observation(["image2"], rows=1), np.ones((1, 12, 32), np.float32)
    obs = vlatune.Observation(**fields | {"images": {"hand": fields["images"]["image2"]}})
    theirs = stock.Stock(checkpoint("pi0 relative")).sample(fields, 2, noise)
    assert (
        np.abs(vlatune.load("card.toml", "cpu").sample(obs, 2, noise=noise) - theirs).max() < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "lines", "message"),
    [
        ("pi0 relative", "cameras = {imgae = 'top'}", "Did you mean 'image'"),
        ("pi0 relative", "embodiment = 'libero_sim'", "'embodiment' does not apply"),
        ("pi0 relative", "s = 13", "s=13 is over its horizon of 12"),
        (
            "pi0 relative",
            "[openpi]\nhorizn = 3",
            "openpi: Unknown key 'horizn'. Did you mean 'horizon'",
        ),
        ("groot libero", "embodiment = 'libero'", "Did you mean 'libero_sim'"),
        ("groot libero", "cameras = {image = 'top'}", "must name all of image, wrist_image"),
    ],
)
def test_a_card_that_does_not_fit(name, lines, message, checkpoint):
    Path("card.toml").write_text(f"checkpoint = '{checkpoint(name)}'\n{lines}")
    refused("card.toml", message)


def test_a_fine_tune_whose_base_has_moved(checkpoint, copy_of):
    copy = copy_of("groot lerobot")
    copy.edit("config.json", lambda content: content.update(base_model_path="/gone/base"))
    refused(copy.path, "name it with `base` in a card")
    Path("card.toml").write_text(f"checkpoint = 'copy'\nbase = '{checkpoint('groot libero')}'")
    assert vlatune.load("card.toml", "cpu").spec.horizon == 16


def test_side_car_files_in_a_subfolder_and_no_embodiment_table(checkpoint, copy_of):
    copy = copy_of("groot libero")
    (copy.path / "embodiment_id.json").unlink()
    (copy.path / "processor").mkdir()
    for name in ("processor_config.json", "statistics.json"):
        (copy.path / name).rename(copy.path / "processor" / name)
    moved, whole = (vlatune.load(path, "cpu") for path in (copy.path, checkpoint("groot libero")))
    assert moved.spec == whole.spec
    assert torch.equal(moved.network.action_in.weight, whole.network.action_in.weight)


def test_an_encoding_that_lerobot_would_ignore(copy_of):
    copy = copy_of("groot libero")
    copy.edit(
        "processor_config.json",
        lambda c: c["processor_kwargs"]["modality_configs"]["libero_sim"]["action"].update(
            mean_std_embedding_keys=["x"]
        ),
    )
    refused(copy.path, "action mean_std_embedding_keys")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"params/_METADATA": {"tree_metadata": {}}, "assets/a/norm_stats.json": {}},
            "JAX checkpoint, but not one of openpi's",
        ),
        (
            {"model.safetensors": {}, "config.json": {"action_horizon": 10}},
            "openpi checkpoint.*Write a card",
        ),
        ({"config.json": {"model_type": "gr00t_n1_5"}}, "has no experiment_cfg/metadata.json"),
        ({"config.json": {"model_type": "Gr00tN1d6"}}, "has no processor_config.json"),
        (
            {
                "config.json": {"type": "groot"},
                BEFORE: {"steps": [{"registry_name": "groot_eagle_encode_v3"}]},
            },
            "has no policy_postprocessor.json",
        ),
        ({"config.json": {"type": "act"}}, "type 'act'.*class of your own"),
        ({"config.json": {"type": "pi0"}}, f"has no {BEFORE}"),
        ({"libero_goal/config.json": {}}, "subfolders: libero_goal"),
        (
            {"adapter_config.json": {"peft_type": "LORA", "use_dora": True}},
            "use_dora.*merge_and_unload",
        ),
    ],
)
def test_other_checkpoints_are_told_what_they_are(files, message):
    for name, content in files.items():
        Path("model", name).parent.mkdir(parents=True, exist_ok=True)
        Path("model", name).write_text(json.dumps(content))
    refused("model", message)


def test_the_built_in_backbone_sizes_are_lerobots():
    from lerobot.policies.groot import groot_n1_7

    from vlatune.models.groot.config import read_shape

    shape, theirs = read_shape(None, {}, 0), groot_n1_7._cosmos_reason2_qwen3_vl_config()
    assert shape == read_shape(None, groot_n1_7.GR00T_N1_7_DEFAULTS, 0)
    assert shape.backbone.image_token_id == theirs.image_token_id
    from_tensors = {"num_hidden_layers", "depth", "vocab_size"}
    not_computed_with = {
        "dtype",
        "bos_token_id",
        "eos_token_id",
        "max_position_embeddings",
        "tie_word_embeddings",
        "model_type",
    }
    for part in ("text_config", "vision_config"):
        ours, wanted = (getattr(config, part).to_dict() for config in (shape.backbone, theirs))
        wanted.get("rope_parameters", {}).pop("mrope_interleaved", None)  # it always is
        assert {
            key for key in wanted if ours.get(key) != wanted[key]
        } <= from_tensors | not_computed_with
