"""openpi's JAX checkpoints and presets, against openpi's own Policy.

openpi_checkpoints.py says how the checkpoints and the expected actions were made.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import torch
from helpers import TESTS, edit_json, unpack_fixtures
from openpi_checkpoints import (
    CONFIGS,
    LORA,
    PI0,
    PI05,
    TOKENIZER,
    difference,
    inputs,
    unpack,
    write_card,
)

import vlatune
from vlatune.models.checkpoints import orbax
from vlatune.models.pi import jax_weights, presets

TOLERANCE = 1e-4
VARIANTS = ("other alphas", "old gripper")
ALOHA_TABLE = {
    "horizon": 50,
    "state_dim": 14,
    "action_dim": 14,
    "state_in_prompt": False,
    "delta_actions": [0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12],
    "assets": "trossen",
}
ALOHA_CAMERAS = {"cameras": dict(presets.ALOHA.cameras)}
LIBERO_STATISTICS = "assets/physical-intelligence/libero"


@pytest.fixture(autouse=True)
def checkpoints(in_scratch_folder, monkeypatch):
    unpack(monkeypatch)


def refused(model, message):
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(model, "cpu")


def hash_of(model):
    return vlatune.load(model, "cpu").checkpoint_hash()


def open_store(checkpoint):
    base = f"{Path(checkpoint).absolute().as_uri()}/params/"
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}).result()


# Parity


@pytest.mark.parametrize("config", [name for name in CONFIGS["flow"] if name not in VARIANTS])
def test_each_preset_gives_openpis_actions(config):
    checkpoint = PI05 if config.startswith("pi05") else LORA if "low_mem" in config else PI0
    card = write_card(checkpoint, config=config)
    assert difference(card, config) < TOLERANCE

    policy = vlatune.load(card, "cpu")
    upstream = CONFIGS["flow"][config]
    assert policy.processor.config.prompt.max_tokens == upstream["max_tokens"]
    assert policy.default_prompt == (upstream["prompt"] or "")
    assert list(policy.reset_pose or ()) == upstream["metadata"].get("reset_pose", [])


def test_lora_is_merged_with_no_card():
    assert difference(LORA, "pi0_libero_low_mem_finetune") < TOLERANCE


def test_other_lora_alphas_scale_only_the_attention_and_change_the_hash():
    card = write_card(LORA, lora_scales=[2, 0.5])
    assert difference(card, "other alphas") < TOLERANCE
    assert hash_of(card) != hash_of(LORA)
    assert hash_of(write_card(LORA, lora_scales=[1, 1])) == hash_of(LORA)
    refused(write_card(PI0, lora_scales=[1, 1]), "the weights have no LoRA")


def test_another_lora_rank_needs_its_scales(monkeypatch):
    language_model, expert = jax_weights.GEMMAS
    monkeypatch.setattr(jax_weights, "GEMMAS", (language_model, expert._replace(lora_rank=8)))
    refused(LORA, "rank 32 where openpi's have 8.*lora_scales")
    card = write_card(LORA, lora_scales=[1, 1])
    assert difference(card, "pi0_libero_low_mem_finetune") < TOLERANCE


# Which config


@pytest.mark.parametrize(
    ("model", "config"), [(PI0, "pi0_libero"), (PI05, "pi05_libero"), (f"{PI05}/params", PI05)]
)
def test_the_path_names_the_config(model, config):
    assert difference(model, config) < TOLERANCE
    policy = vlatune.load(model, "cpu")
    assert (policy.spec.env, policy.spec.s, policy.spec.gripper) == ("libero:long", 5, (6,))
    assert policy.origins["H"] == f"openpi's config {config}"


def test_a_cards_keys_override_its_preset():
    keys = {"s": 3, "rate_hz": 10, "cameras": {"base_0_rgb": "top"}}
    spec = vlatune.load(write_card(PI05, keys, horizon=4), "cpu").spec
    assert (spec.horizon, spec.s, spec.rate_hz, spec.cameras) == (4, 3, 10, ("top",))
    assert spec.action_kind == "delta"

    other_robot = vlatune.load(write_card(PI05, action_dim=6), "cpu").spec
    assert (other_robot.action_meaning, other_robot.env, other_robot.gripper) == (None, None, ())


def test_a_card_that_states_everything_takes_nothing_from_the_path():
    card = write_card(PI0, ALOHA_CAMERAS, **ALOHA_TABLE, adapt_to_pi=True)
    assert difference(card, "pi0_aloha") < TOLERANCE
    assert vlatune.load(card, "cpu").spec.env is None


def test_a_config_that_is_unknown_or_does_not_fit_is_refused():
    shutil.copytree(PI0, "checkpoints/my_robot/pi0_libero/100")
    refused("checkpoints/my_robot/pi0_libero/100", 'names no config.*config = "pi05_libero"')
    refused(write_card("checkpoints/my_robot/pi0_libero/100", horizon=5), "lacks state_dim, ")
    refused(write_card(PI0, config="pi0_libreo"), "Did you mean 'pi0_libero'")
    refused(write_card(PI0, config="pi05_libero"), "weights are pi0, and")
    refused("checkpoints/pi0_libero/mine", "Name one, such as checkpoints/pi0_libero/mine/100")
    refused("pi05_droid_finetune", "publishes no weights")


def test_statistics_that_contradict_the_preset_are_refused():
    shutil.move(f"{LORA}/{LIBERO_STATISTICS}", f"{LORA}/assets/mine")
    refused(LORA, "uses the statistics physical-intelligence/libero.*only mine")
    assert difference(write_card(LORA, assets="mine"), "pi0_libero_low_mem_finetune") < TOLERANCE

    shutil.copy(f"{PI0}/assets/trossen/norm_stats.json", f"{PI0}/{LIBERO_STATISTICS}")
    refused(PI0, "more than the 8 numbers of state")


def set_means(checkpoint, assets, index, state, actions):
    def change(content):
        content["norm_stats"]["state"]["mean"][index] = state
        content["norm_stats"]["actions"]["mean"][index] = actions

    edit_json(f"{checkpoint}/{assets}/norm_stats.json", change)


@pytest.mark.parametrize(
    ("config", "state", "as_preset", "as_edited", "mask"),
    [
        ("pi0_libero", 2.97, -2.96, 0.01, []),  # displacements, less the hand's angle of about pi
        ("pi05_libero", 2.97, 0.01, -2.96, [0, 1, 2, 3, 4, 5]),
        ("pi0_aloha_sim", -0.9, -0.88, 0.02, [0, 1, 2, 3, 4, 5]),  # target positions
        ("pi0_aloha", -0.9, 0.02, -0.88, []),
    ],
)
def test_statistics_that_show_an_edited_delta_mask_are_refused(
    config, state, as_preset, as_edited, mask
):
    checkpoint = shutil.move(PI05 if "pi05" in config else PI0, "mine")
    assets = presets.PRESETS[config].assets.replace(
        "trossen", "lerobot/aloha_sim_transfer_cube_human"
    )
    set_means(checkpoint, f"assets/{assets}", 3, state, as_preset)
    card = write_card(checkpoint, config=config, assets=assets)
    vlatune.load(card, "cpu")
    set_means(checkpoint, f"assets/{assets}", 3, state, as_edited)
    refused(card, "action 3 an offset from the state.*set delta_actions")
    vlatune.load(write_card(checkpoint, config=config, assets=assets, delta_actions=mask), "cpu")


def test_padding_is_not_taken_for_the_last_numbers_of_the_presets_robot():
    def shorten_actions(content):
        for values in content["norm_stats"]["actions"].values():
            values[6:] = [0.0] * 26

    edit_json(f"{PI0}/{LIBERO_STATISTICS}/norm_stats.json", shorten_actions)
    refused(PI0, "fewer than the 7 numbers of actions")


def test_a_fine_tune_whose_config_is_taken_from_its_path_says_what_is_assumed(caplog):
    vlatune.load(PI05, "cpu")
    vlatune.load(write_card(PI0, config="pi0_libero"), "cpu")
    assert "going by its path" not in caplog.text
    vlatune.load(PI0, "cpu")
    assert "assumes horizon = 50, delta_actions = [0, 1, 2, 3, 4, 5]" in caplog.text


def test_a_converted_checkpoint_takes_a_preset_and_keeps_its_hash(caplog):
    stored = TESTS / "fixtures/stored/0.1.0"
    unpack_fixtures(".", stored / "vla.tar.xz")
    old_hash = json.loads((stored / "vla-hashes.json").read_text())["openpi-pi05_libero/card.toml"]
    tokenizer = {"tokenizer": "openpi-pi05_libero/tokenizer"}
    edit_json("openpi-pi05_libero/config.json", lambda config: config.update(action_horizon=10))
    assert hash_of(write_card("openpi-pi05_libero", tokenizer, config="pi05_libero")) == old_hash

    edit_json("openpi-pi05_libero/config.json", lambda config: config.update(use_force=True))
    vlatune.load("card.toml", "cpu")
    assert "does not apply: use_force" in caplog.text
    edit_json("openpi-pi05_libero/config.json", lambda config: config.update(action_horizon=20))
    refused("card.toml", "action_horizon of 20, and openpi's config has 10")


@pytest.mark.parametrize("config", CONFIGS["autoregressive"])
def test_a_fast_config_is_refused_with_the_reason(config):
    refused(config, "pi0-FAST.*text tokens")


def test_fast_weights_are_refused_with_the_reason():
    refused(write_card(PI0, config="pi0_fast_libero"), "pi0-FAST.*text tokens")

    def keep_only_paligemma(metadata):
        tree = metadata["tree_metadata"]
        metadata["tree_metadata"] = {key: tree[key] for key in tree if "PaliGemma" in key}

    edit_json(f"{PI0}/params/_METADATA", keep_only_paligemma)
    refused(PI0, "no action expert, so it is a pi0-FAST")


# ALOHA


def test_adapt_to_pi_is_required_for_14_actions_and_changes_the_hash():
    refused(write_card(PI0, ALOHA_CAMERAS, **ALOHA_TABLE), "Set adapt_to_pi.*AlohaDataConfig")
    refused(write_card(PI0, config="pi0_libero", **ALOHA_TABLE), "Set adapt_to_pi")
    refused(write_card(PI0, adapt_to_pi=True), "adapt_to_pi is for ALOHA")
    tables = [{}, {"adapt_to_pi": False}, {"old_aloha_gripper": True}]
    hashes = {hash_of(write_card(PI0, config="pi0_aloha", **table)) for table in tables}
    assert len(hashes) == len(tables)


def test_a_fine_tune_with_padded_statistics_must_state_its_grippers_scale():
    shutil.move(f"{PI0}/assets/trossen", f"{PI0}/assets/mine")
    refused(write_card(PI0, config="pi0_aloha", assets="mine"), "Set old_aloha_gripper")
    card = write_card(PI0, config="pi0_aloha", assets="mine", old_aloha_gripper=True)
    assert difference(card, "old gripper") < TOLERANCE


@pytest.mark.parametrize("config", ["pi0_aloha", "pi0_aloha_sim"])
@pytest.mark.parametrize("old_gripper", [False, True])
def test_adapt_to_pi_has_an_inverse(config, old_gripper):
    policy = vlatune.load(write_card(PI0, config=config, old_aloha_gripper=old_gripper), "cpu")
    processor = policy.processor
    generator = torch.Generator().manual_seed(0)
    chunk = torch.randn(2, 5, 14, generator=generator)
    state = torch.rand(2, 14, generator=generator)
    actions = processor.to_robot_units(chunk, state)
    torch.testing.assert_close(processor.to_model_units(actions, state), chunk)
    normalizer = processor.config.state_normalizer
    torch.testing.assert_close(normalizer.unnormalize(normalizer.normalize(state)), state)


# The tokenizer


@pytest.mark.parametrize("tokenizer", ["tokenizer", TOKENIZER])
def test_the_sentencepiece_file_is_named_by_its_folder_or_its_path(tokenizer):
    shutil.rmtree("openpi-cache")
    assert difference(write_card(PI05, {"tokenizer": tokenizer}), PI05) < TOLERANCE
    Path(TOKENIZER).write_text("<html>Sign in</html>")
    refused("card.toml", "cannot be read as a SentencePiece model")


def test_a_tokenizer_beside_the_weights_is_used_and_is_not_hashed():
    original_hash = hash_of(PI05)
    shutil.rmtree("openpi-cache")
    shutil.copy(TOKENIZER, PI05)
    assert hash_of(PI05) == original_hash


# The weights' files


def test_the_hash_follows_the_weights_and_not_their_place():
    shutil.copytree(PI05, "elsewhere/pi05_libero")
    assert hash_of("elsewhere/pi05_libero") == hash_of(PI05)
    store = open_store(PI05)
    store["params.time_mlp_in.bias/0"] = store["params.time_mlp_out.bias/0"]
    assert hash_of("elsewhere/pi05_libero") != hash_of(PI05)


def test_missing_or_damaged_weights_are_never_read_as_zeros():
    store = open_store(PI05)
    key = "params.PaliGemma.llm.layers.mlp_1.linear/0.0.0"
    store[key] = store[key][:-50]
    refused(PI05, "mlp_1.linear is incomplete or damaged")
    del store[key]
    refused(PI05, "0.0.0 is missing")

    for checkpoint, damage in ((PI0, Path.unlink), (LORA, lambda path: path.write_bytes(b"cut"))):
        data_files = Path(checkpoint, "params/ocdbt.process_0/d").iterdir()
        damage(max(data_files, key=lambda path: path.stat().st_size))
        refused(checkpoint, "incomplete or damaged.*download the whole checkpoint")


def test_malformed_metadata_or_statistics_are_named():
    edit_json(f"{PI0}/params/_METADATA", lambda content: content["tree_metadata"].update(x=None))
    refused(PI0, "_METADATA does not list arrays")
    statistics = f"{PI05}/{LIBERO_STATISTICS}/norm_stats.json"
    edit_json(statistics, lambda content: content["norm_stats"].update(actions=[1]))
    refused(PI05, "malformed statistics of actions")


def test_half_an_adapter_is_not_dropped():
    def drop_one_factor(metadata):
        tree = metadata["tree_metadata"]
        del tree[next(key for key in tree if "'mlp', 'linear_lora_b'" in key)]

    edit_json(f"{LORA}/params/_METADATA", drop_one_factor)
    refused(LORA, "no place for, such as PaliGemma/llm/layers/mlp/linear_lora_a")


@pytest.mark.parametrize("driver", ["file", "ocdbt"])
@pytest.mark.parametrize("chunks", [(5, 2, 30, 70), (2, 1, 7, 70), (3, 2, 30, 16)])
def test_any_part_of_any_chunk_grid_is_read_in_any_order(driver, chunks, monkeypatch):
    monkeypatch.setattr(orbax, "BLOCK_BYTES", 1000)
    base = f"{Path('store').absolute().as_uri()}/"
    kvstore = base if driver == "file" else {"driver": "ocdbt", "base": base}
    values = np.random.default_rng(0).standard_normal((5, 2, 30, 70), np.float32)
    header = {"shape": values.shape, "chunks": chunks, "dtype": "<f4", "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr", "kvstore": kvstore, "path": "w", "metadata": header}
    tensorstore.open(spec, create=True).result()[...] = values

    array = orbax.OrbaxArray(tensorstore.KvStore.open(kvstore).result(), "w", "store")
    for index in [(3, 1), (0, 0), (0, 1), (4, 1), (4, 1), (2,), ()]:
        np.testing.assert_array_equal(array.read(*index), values[index])


def test_bf16_stays_close_to_fp32():
    exact = vlatune.load(LORA, "cpu")
    obs, noise = inputs(exact.spec)
    expected = exact.sample(obs, noise=noise)
    actions = vlatune.load(LORA, "cpu", "bf16").sample(obs, noise=noise)
    assert 0 < np.abs(actions - expected).max() < 0.05 * np.abs(expected).max()
