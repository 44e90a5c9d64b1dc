"""SmolVLA against stock lerobot, on tiny checkpoints that lerobot's own classes save.

A slot is one of a model's image inputs. A card is the user's TOML file of what a checkpoint's own
files do not say. N is the number of solver steps.
"""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TESTS, edit_json, run_json, serving, stored_episodes
from observations import observation
from safetensors.torch import load_file, save_file
from test_graphs import CpuPool

import vlatune
from vlatune.commands.export import export
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import UnsupportedVariantError
from vlatune.models.smolvla.family import SmolVlaFamily
from vlatune.models.vla.acceleration import use_graphs

ARM = f"{TESTS / 'own_env.py'}:Arm"
PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"
IMAGES = "observation.images."
BASE_SLOTS = ("camera1", "camera2", "camera3")  # as smolvla_base has them

# The arguments of `save_smolvla` for each checkpoint. Together they vary every key that matters.
VARIANTS = {
    "default": {},
    "self-attention": {
        "attention_mode": "self_attn",
        "num_vlm_layers": 3,
        "expert_width_multiplier": 0.5,
        "resize_imgs_with_padding": (96, 96),
        "min_period": 0.01,
        "max_period": 2.0,
        "max_state_dim": 10,
        "max_action_dim": 12,
    },
    "shallow expert": {
        "num_vlm_layers": 0,
        "num_expert_layers": 2,
        "self_attn_every_n_layers": -1,
        "resize_imgs_with_padding": (32, 32),
    },
    "markers and padding": {
        "add_image_special_tokens": True,
        "empty_cameras": 2,
        "prefix_length": 90,
        "pad_language_to": "max_length",
        "self_attn_every_n_layers": 3,
    },
    "aloha": {"adapt_to_pi_aloha": True, "dims": (14, 14), "cameras": ("top",), "empty_cameras": 2},
    "two of three slots": {
        "cameras": BASE_SLOTS,
        "renames": {f"{IMAGES}wrist": f"{IMAGES}camera2", f"{IMAGES}top": f"{IMAGES}camera1"},
        "add_image_special_tokens": True,
        "empty_cameras": 1,
    },
    "camera in an empty slot": {
        "cameras": ("top",),
        "renames": {f"{IMAGES}wrist": f"{IMAGES}empty_camera_0"},
        "add_image_special_tokens": True,
        "empty_cameras": 2,
    },
}
CAMERAS = {
    "aloha": ("top",),
    "two of three slots": ("top", "wrist"),
    "camera in an empty slot": ("top", "wrist"),
}


@pytest.fixture(scope="module")
def saved(builder, tmp_path_factory):
    """Return a function that gives the folder of a variant, which is saved only once."""

    @functools.cache
    def save(name):
        return builder.save_smolvla(tmp_path_factory.mktemp("smolvla"), **VARIANTS[name])

    return save


@pytest.fixture
def copy(saved):
    """Return a copy of the default checkpoint, for a test to change."""
    return shutil.copytree(saved("default"), Path("copy").absolute())


def inputs(policy, size=(120, 160), rows=3):
    """Return an observation's fields, with a different prompt in each row, and noise."""
    fields = observation(policy.spec.cameras, policy.spec.state_dim, size, rows)
    shape = (rows, *policy.spec.noise_shape)
    return fields, np.random.default_rng(1).standard_normal(shape, np.float32)


def sample(policy, N=2):
    fields, noise = inputs(policy)
    return policy.sample(vlatune.Observation(**fields), N, noise=noise)


def assert_agrees(policy, reference, N=2, size=(120, 160)):
    """Compare with stock lerobot, on a batch whose rows have clearly different actions."""
    fields, noise = inputs(policy, size)
    expected = reference.sample(fields, N, noise)
    actual = policy.sample(vlatune.Observation(**fields), N, noise=noise)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() < 1e-4
    assert np.abs(expected[0] - expected[1]).max() > 0.1


def read_config(folder):
    """Read a checkpoint as SmolVLA's own family does, with no fallback to lerobot's classes."""
    card = ModelCard(checkpoint=str(folder))
    return SmolVlaFamily().read_config(CheckpointFolder(str(folder)), card)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_mixed_batch_agrees_with_stock(name, saved, stock):
    policy = vlatune.load(saved(name), "cpu")
    assert policy.engine_name() == "plain"
    assert policy.spec.cameras == CAMERAS.get(name, ("image", "image2"))
    assert (policy.spec.horizon, policy.spec.s, policy.spec.N) == (12, 6, 10)
    reference = stock.Stock(saved(name))
    for N, size in [(1, (64, 64)), (2, (97, 61)), (10, (120, 160))]:
        assert_agrees(policy, reference, N, size)


def test_relative_actions_agree_with_stock(copy, stock):
    names = [*"abcdef", "gripper"]
    settings = {"enabled": True, "exclude_joints": ["gripper"], "action_names": names}
    relative = {"registry_name": "relative_actions_processor", "config": settings}
    absolute = {"registry_name": "absolute_actions_processor", "config": {"enabled": True}}
    edit_json(copy / PREPROCESSOR, lambda content: content["steps"].insert(2, relative))
    edit_json(copy / POSTPROCESSOR, lambda content: content["steps"].insert(1, absolute))
    policy = vlatune.load(copy, "cpu")
    assert policy.spec.gripper == (6,)
    assert_agrees(policy, stock.Stock(copy))


def test_aloha_actions_convert_back_for_real_time_chunking(saved):
    policy = vlatune.load(saved("aloha"), "cpu")
    fields, noise = inputs(policy)
    context = policy.encode(vlatune.Observation(**fields))
    x = torch.tensor(noise)
    torch.testing.assert_close(policy.normalize(context, policy.decode(context, x)), x[..., :14])


def test_samples_share_a_prefix(saved):
    policy = vlatune.load(saved("default"), "cpu")
    obs = vlatune.Observation(**inputs(policy)[0])
    noise = np.random.default_rng(2).standard_normal((3, 2, *policy.spec.noise_shape), np.float32)
    together = policy.sample(obs, 2, "heun", noise=noise, samples=2)
    for k in range(2):
        alone = policy.sample(obs, 2, "heun", noise=noise[:, k])
        np.testing.assert_allclose(together[:, k], alone, atol=1e-5)


def test_cuda_graphs_cover_every_prompt_after_the_warm_up(saved):
    eager = vlatune.load(saved("default"), "cpu")
    policy = vlatune.load(saved("default"), "cpu")
    pool = CpuPool()
    use_graphs(policy, pool)
    captures = pool.captures
    assert captures > 0
    noise = np.ones((1, *policy.spec.noise_shape))
    for words in (1, 15, 30, 46):
        obs = policy.example("the" + " the" * (words - 1))
        expected = eager.sample(obs, 2, noise=noise)
        np.testing.assert_allclose(policy.sample(obs, 2, noise=noise), expected, atol=1e-5)
    assert pool.captures == captures


def test_bf16_is_as_close_to_fp32_as_stocks_bf16(saved, stock):
    policy = vlatune.load(saved("default"), "cpu", "bf16")
    fields, noise = inputs(policy)
    exact = stock.Stock(saved("default")).sample(fields, 2, noise)
    stock_bf16 = stock.Stock(saved("default"), bf16=True).sample(fields, 2, noise)
    assert 0 < np.abs(sample(policy) - exact).mean() <= np.abs(stock_bf16 - exact).mean()


def test_a_lora_adapter_is_merged_as_peft_applies_it(saved, stock):
    base = saved("default")
    reference = stock.Stock(base)
    reference.policy.config.pretrained_path = base
    adapted = reference.policy.wrap_with_peft(peft_cli_overrides={"r": 4})  # lerobot's own targets
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    shutil.copytree(base, "adapter", ignore=shutil.ignore_patterns("model.safetensors"))
    adapted.save_pretrained("adapter")
    policy = vlatune.load("adapter", "cpu")
    assert_agrees(policy, reference)
    assert np.abs(sample(policy) - sample(vlatune.load(base, "cpu"))).max() > 0.01


def as_lerobot_0_4(folder, load_vlm_weights):
    """Remove what lerobot has added since 0.4.0: some config keys, and the tokenizer's copy."""
    config = json.loads((folder / "config.json").read_text())
    newer_keys = ["compile_model", "compile_mode", "rtc_config", "use_peft", "dtype"]
    for key in [*newer_keys, "pretrained_revision", "optimizer_fused", "trust_remote_code"]:
        config.pop(key, None)
    config["load_vlm_weights"] = load_vlm_weights
    (folder / "config.json").write_text(json.dumps(config))

    def name_the_vlm(content):
        step = content["steps"][3]
        del step["artifacts"]
        step["config"]["tokenizer_name"] = config["vlm_model_name"]

    edit_json(folder / PREPROCESSOR, name_the_vlm)
    shutil.rmtree(folder / "tokenizer")


def test_a_fine_tune_from_lerobot_0_4_whose_vlm_has_moved(copy, saved):
    edit_json(copy / "config.json", lambda content: content.update(vlm_model_name="/gone/SmolVLM2"))
    as_lerobot_0_4(copy, load_vlm_weights=True)
    # Fine-tunes of smolvla_base keep its state size of 6, whatever their statistics have.
    edit_json(
        copy / "config.json",
        lambda content: content["input_features"]["observation.state"].update(shape=[6]),
    )
    with pytest.raises(vlatune.InputError, match="name it with `tokenizer` in a card"):
        vlatune.load(copy, "cpu")
    expected = sample(vlatune.load(saved("default"), "cpu"))
    for key in ("tokenizer", "base"):
        Path("card.toml").write_text(f"checkpoint = 'copy'\n{key} = 'copy/vlm'")
        assert np.array_equal(sample(vlatune.load("card.toml", "cpu")), expected)


def test_a_float32_tower_from_lerobot_0_4_needs_its_positions_stated(copy, saved, stock):
    """transformers 4.57 gave a float32 tower's 8 rows of patches the positions 0, 0, 1, ... 6."""
    as_lerobot_0_4(copy, load_vlm_weights=False)
    with pytest.raises(vlatune.InputError, match="set `shifted_patch_positions = true`"):
        vlatune.load(copy, "cpu")
    Path("exact.toml").write_text("checkpoint = 'copy'\nshifted_patch_positions = false")
    Path("shifted.toml").write_text("checkpoint = 'copy'\nshifted_patch_positions = true")
    exact = vlatune.load("exact.toml", "cpu")
    shifted = vlatune.load("shifted.toml", "cpu")
    assert exact.checkpoint_hash() != shifted.checkpoint_hash()

    reference = stock.Stock(saved("default"))
    assert_agrees(exact, reference)
    tower = reference.policy.model.vlm_with_expert.vlm.model.vision_model
    table = tower.embeddings.position_embedding.weight
    cells = [0, 0, 1, 2, 3, 4, 5, 6]
    table.data = table.data.view(8, 8, -1)[cells][:, cells].flatten(0, 1)
    assert_agrees(shifted, reference)

    Path("newer.toml").write_text("checkpoint = 'copy'\nlerobot_version = '0.5.1'")
    assert vlatune.load("newer.toml", "cpu").checkpoint_hash() == exact.checkpoint_hash()


def test_a_checkpoint_with_no_processors_is_told_how_to_get_them(copy):
    (copy / PREPROCESSOR).unlink()
    with pytest.raises(vlatune.InputError, match="migrate_policy_normalization"):
        vlatune.load(copy, "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_depth": True}, "the key 'use_depth'"),
        ({"resize_imgs_with_padding": None}, "needs a square"),
        ({"resize_imgs_with_padding": [128, 32]}, "needs a square"),
        ({"resize_imgs_with_padding": [70, 70]}, "a multiple of 32"),
    ],
)
def test_what_only_lerobot_can_run_is_declined(settings, message, copy):
    edit_json(copy / "config.json", lambda content: content.update(settings))
    with pytest.raises(UnsupportedVariantError, match=message):
        read_config(copy)


def test_a_declined_checkpoint_runs_on_lerobots_classes(copy, stock):
    edit_json(
        copy / "config.json", lambda content: content.update(resize_imgs_with_padding=[70, 70])
    )
    policy = vlatune.load(copy, "cpu", "fp32")
    assert policy.engine_name() != "plain"
    assert_agrees(policy, stock.Stock(copy))


def test_a_vlm_with_other_layers_is_declined(copy):
    edit_json(
        copy / "config.json", lambda content: content.update(vlm_model_name=str(copy / "vlm"))
    )
    edit_json(
        copy / "vlm/config.json", lambda content: content["text_config"].update(hidden_act="relu")
    )
    with pytest.raises(UnsupportedVariantError, match=r"'relu' as text_config\.hidden_act"):
        read_config(copy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_delta_joint_actions_aloha": True}, "neither lerobot nor vlatune"),
        ({"adapt_to_pi_aloha": True}, "is for 14 joints"),
        ({"num_steps": "ten"}, "'ten' as num_steps"),
        ({"num_expert_layers": 3}, "do not divide"),
        ({"num_vlm_layers": 2}, "no place for"),
        ({"attention_mode": "self_attn"}, "k_proj.weight has the shape"),
        ({"expert_width_multiplier": 0.5}, "has the shape"),
    ],
)
def test_a_config_that_does_not_fit_the_checkpoint_is_refused(settings, message, copy):
    edit_json(copy / "config.json", lambda content: content.update(settings))
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(copy, "cpu")


def test_a_missing_tensor_or_a_long_prompt_is_refused(copy):
    policy = vlatune.load(copy, "cpu")
    with pytest.raises(vlatune.InputError, match="over this model's limit of 48"):
        policy.sample(policy.example("the " * 60))
    tensors = {key: value.clone() for key, value in load_file(copy / "model.safetensors").items()}
    del tensors["model.vlm_with_expert.lm_expert.layers.3.self_attn.v_proj.weight"]
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(vlatune.InputError, match="lacks the tensor"):
        vlatune.load(copy, "cpu")


def test_an_export_agrees_at_shapes_that_it_never_saw(builder, stock):
    settings = {"num_vlm_layers": 2, "add_image_special_tokens": True, "empty_cameras": 1}
    source = builder.save_smolvla(Path("source").absolute(), **settings)
    reference = stock.Stock(source)
    spec = vlatune.load(source, "cpu").spec
    export(str(source), Path("onnx"))
    shutil.rmtree(source)
    policy = vlatune.load("onnx", "cpu")
    assert (policy.engine_name(), policy.spec) == ("onnx", spec)
    assert_agrees(policy, reference, N=10, size=(97, 61))


@pytest.mark.usefixtures("in_process_workers")
def test_check_grid_and_spread(saved):
    model = saved("default")
    findings = run_json("check", "--model", model, "--env", ARM)
    assert (findings["kind"], findings["text"]) == ("SmolVLA (lerobot)", repr("lift the cube\n"))
    assert "ran a chunk" in findings["simulator"]

    options = {"model": model, "env": ARM, "N": "1,3"}
    result = vlatune.grid(**options, s=4, delay=2, join="rtc", episodes=1, report=False)
    assert len(stored_episodes(result.run)) == 2
    assert all(cell.spread > 0 for cell in result.cells)
    assert all(row.radius > 0 for row in vlatune.spread(**options, observations=2).rows)


def test_serve_answers_openpis_client(saved):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    frame = np.zeros((48, 64, 3), np.uint8)
    request = {
        "observation/image": frame,
        "observation/wrist_image": frame,
        "observation/state": np.zeros(8),
        "prompt": "lift the cube",
    }
    with serving("--model", saved("default"), "--N", 2) as server:
        actions = WebsocketClientPolicy(server.openpi).infer(request)["actions"]
    assert actions.shape == (12, 7)
    assert np.isfinite(actions).all()
