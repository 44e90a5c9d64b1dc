"""The shipped model cards, on tiny checkpoints that have the keys of the released ones.

The keys, cameras and gripper statistics here are those of the hub's files, as public repositories
quote them. Only the sizes and the weights are made up.
"""

import fnmatch
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import TESTS, editing, unpack_fixtures
from observations import observation
from safetensors.torch import save_file

import vlatune
from vlatune.actions import LIBERO_ACTIONS
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import require_fit
from vlatune.models.vla.backend import VlaBackend

IMAGES = "observation.images."
LIBERO_CAMERAS = ("image", "wrist_image")
LIBERO = NamedEnv(
    "libero:long",
    vlatune.EnvSpec(
        state_dim=8,
        action_dim=7,
        max_steps=9,
        cameras=LIBERO_CAMERAS,
        action_meaning=LIBERO_ACTIONS,
        action_kind="delta",
        rate_hz=20.0,
        gripper=(6,),
    ),
)
# What the config.json of nvidia/GR00T-N1.7-LIBERO has besides the architecture's sizes.
GROOT_LIBERO_KEYS_BY_VALUE = [
    (
        False,
        """action_space_prompt apply_sincos_state_encoding do_human_interpolation exclude_state
        letter_box_transform load_bf16 reproject_vision tune_llm tune_visual use_future_tokens
        use_mean_std""",
    ),
    (
        True,
        """add_pos_embed formalize_language random_history_crop tune_diffusion_model tune_linear
        tune_projector tune_vlln use_albumentations use_alternate_vl_dit use_flash_attention
        use_percentiles use_vl_self_attention use_vlln""",
    ),
    (None, "attn_implementation human_embodiment_tags"),
    (0, "language_dropout_prob random_rotation_angle state_gaussian_noise_std tune_top_llm_layers"),
    (0.2, "attn_dropout state_dropout_prob"),
    (20, "interpolation_steps"),
    (6.0, "rtc_ramp_rate"),
    ("bfloat16", "dtype model_dtype"),
]
BASE_MODEL_ROBOTS = ("oxe_droid_relative_eef_relative_joint", "xdof_relative_eef_relative_joint")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    return unpack_fixtures(folder, "stored/0.1.0/vla.tar.xz", "upstream/lerobot-vintages.tar.xz")


def load_shipped_card(name):
    """Load a card from backends/, with ./model in the place of its checkpoint."""
    text = (TESTS.parent / "backends" / f"{name}.toml").read_text()
    text = re.sub(r"(?m)^(checkpoint|revision) = .*\n", "", text)
    Path("card.toml").write_text(f"checkpoint = 'model'\n{text}")
    return vlatune.load("card.toml", "cpu")


def assert_runs_on_libero(policy):
    """Assert that vlatune's own network runs the policy, and on LIBERO's cameras in their order."""
    assert isinstance(policy, VlaBackend)
    assert tuple(require_fit(policy.spec, LIBERO, {}).values()) == LIBERO_CAMERAS
    assert policy.spec.gripper == (6,)
    assert policy.sample(policy.example("lift the bowl"), 1).shape[-1] == 7


def use_lerobots_libero_statistics():
    """Normalize by mean and std, with the cameras and the gripper of lerobot's LIBERO data."""
    statistics = {
        "observation.state.mean": torch.zeros(8),
        "observation.state.std": torch.ones(8),
        "action.mean": torch.tensor([0, 0, 0, 0, 0, 0, -0.05]),
        "action.std": torch.tensor([0.3, 0.4, 0.4, 0.04, 0.06, 0.08, 0.999]),
        f"{IMAGES}image.mean": torch.zeros(3, 1, 1),
        f"{IMAGES}image2.mean": torch.zeros(3, 1, 1),
    }
    for file in ("policy_preprocessor.json", "policy_postprocessor.json"):
        with editing(Path("model", file)) as content:
            (step,) = [step for step in content["steps"] if "norm_map" in step["config"]]
            step["config"]["norm_map"].update(STATE="MEAN_STD", ACTION="MEAN_STD")
            save_file(statistics, Path("model", step["state_file"]))


def copy_groot(unpacked, *robots):
    """Copy the tiny GR00T as a fine-tune of the base model, with its robot under each tag given."""
    shutil.copytree(unpacked / "nvidia-libero", "model")
    tags = [*BASE_MODEL_ROBOTS, *robots]
    with editing("model/config.json") as config:
        for value, keys in GROOT_LIBERO_KEYS_BY_VALUE:
            config.update(dict.fromkeys(keys.split(), value))
    with editing("model/processor_config.json") as content:
        settings = content["processor_kwargs"]
        for key in ("model_name", "model_type", "clip_outliers"):  # NVIDIA's own files lack these
            del settings[key]
        modalities = settings["modality_configs"]["libero_sim"]
        settings["modality_configs"] = dict.fromkeys(tags, modalities)
    with editing("model/statistics.json") as statistics:
        statistics.update(dict.fromkeys(tags, statistics.pop("libero_sim")))


@pytest.mark.parametrize(("name", "numbers_in_prompt"), [("pi0", 0), ("pi05", 32)])
def test_the_pi_cards_run_as_lerobot_did_before_0_5(name, numbers_in_prompt, unpacked):
    shutil.copytree(unpacked / f"0.4.2-{name}", "model")
    with editing("model/config.json") as config:
        del config["rtc_config"]  # the released ones are older than this key, and than use_peft
        config.update(compile_model=True, gradient_checkpointing=True, dtype="bfloat16")
    use_lerobots_libero_statistics()
    policy = load_shipped_card(name)
    assert_runs_on_libero(policy)
    assert "before 0.4.3" in policy.checkpoint_facts()["trained by"]
    text = policy.model_input(policy.example("lift")).text
    assert len(re.findall(r"\d+", text)) == numbers_in_prompt


@pytest.mark.parametrize(("slots", "state_size"), [(2, 8), (3, 6)])
def test_the_smolvla_card_runs(slots, state_size, builder):
    """Revisions before the card's still list the base model's three slots and state of six."""
    builder.save_smolvla(
        Path("model").absolute(),
        cameras=("camera1", "camera2", "camera3")[:slots],
        renames={f"{IMAGES}image": f"{IMAGES}camera1", f"{IMAGES}image2": f"{IMAGES}camera2"},
    )
    with editing("model/config.json") as config:
        for key in ("pretrained_revision", "compile_model", "compile_mode"):
            config.pop(key, None)
        config.update(load_vlm_weights=True, prefix_length=0, num_expert_layers=0)
        config["input_features"]["observation.state"]["shape"] = [state_size]
    use_lerobots_libero_statistics()
    assert_runs_on_libero(load_shipped_card("smolvla"))


def test_the_groot_card_runs(unpacked):
    copy_groot(unpacked, "libero_sim")
    policy = load_shipped_card("groot")
    assert_runs_on_libero(policy)
    assert policy.spec.horizon == 16


@pytest.mark.parametrize("switch", ["action_space_prompt", "do_human_interpolation"])
def test_a_switch_that_nvidias_fine_tunes_have_off_is_refused_when_on(switch, unpacked):
    copy_groot(unpacked, "libero_sim")
    with editing("model/config.json") as config:
        config[switch] = True
    with pytest.raises(vlatune.InputError, match=f"sets {switch} to true"):
        vlatune.load("model", "cpu")


@pytest.mark.parametrize("robot", ["new_embodiment", "libero_sim"])
def test_a_groot_fine_tune_needs_no_card_to_pass_over_its_base_models_robots(robot, unpacked):
    copy_groot(unpacked, robot)
    assert robot in vlatune.load("model", "cpu").checkpoint_facts()["kind"]


@pytest.mark.parametrize("robots", [(), ("libero_sim", "new_embodiment")])
def test_a_groot_with_no_single_fine_tuned_robot_needs_a_card(robots, unpacked):
    copy_groot(unpacked, *robots)
    with pytest.raises(vlatune.InputError, match="several robots"):
        vlatune.load("model", "cpu")


def test_a_robot_that_lerobots_table_lacks_gets_the_weights_that_lerobot_gave_it(copy_of, stock):
    """The released base model's embodiment_id.json has no "new_embodiment"."""
    fine_tune = copy_of("groot lerobot new robot")

    def drop_tag(content):
        for step in content["steps"]:
            step["config"].get("embodiment_mapping", {}).pop("new_embodiment", None)

    fine_tune.edit("policy_preprocessor.json", drop_tag)
    policy = vlatune.load(fine_tune.path, "cpu")
    fields = observation(policy.spec.cameras, policy.spec.state_dim, (64, 64), rows=1)
    noise = np.random.default_rng(0).standard_normal((1, *policy.spec.noise_shape), np.float32)
    actions = policy.sample(vlatune.Observation(**fields), 4, noise=noise)
    expected = stock.Stock(fine_tune.path).sample(fields, 4, noise)
    assert np.abs(actions - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("subfolder", ["", "libero_10"])
@pytest.mark.parametrize("name", ["0.4.4-pi05", "lerobot-0.6.1-pi05", "nvidia-libero"])
def test_a_hub_id_downloads_every_file_that_is_read(name, subfolder, unpacked, monkeypatch):
    """Between them, these need train_config.json, tokenizer/, processor/ and sharded weights."""
    repository = Path("repository").absolute()
    source = shutil.copytree(unpacked / name, repository / subfolder)
    if name == "nvidia-libero":
        (source / "processor").mkdir()
        for file in ("processor_config.json", "statistics.json", "embodiment_id.json"):
            (source / file).rename(source / "processor" / file)
    snapshot = Path("snapshot").absolute()

    def download_file(_repository, file, revision):
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(repository / file, snapshot / file)

    def download_matching(_repository, revision, allow_patterns):
        for path in repository.rglob("*"):
            file = path.relative_to(repository).as_posix()
            if path.is_file() and any(fnmatch.fnmatch(file, each) for each in allow_patterns):
                download_file(_repository, file, revision)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_matching)
    downloaded = vlatune.load(f"someone/policy/{subfolder}".rstrip("/"), "cpu")
    assert downloaded.checkpoint_hash() == vlatune.load(source, "cpu").checkpoint_hash()
