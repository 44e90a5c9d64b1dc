"""pi0 and pi0.5 as each release of lerobot saved them, and as users then changed them.

tests/fixtures/upstream/lerobot-vintages.tar.xz holds:

- Tiny checkpoints, each built and saved by the release in its name. Every weight is random. A
  case.npz has the actions that the same release gave on frames that are not square. Releases 0.4
  ran on transformers 4.53.2 with openpi's replaced files, and releases 0.5 on transformers 5.3.0.
  Those from 0.5.1 have relative actions, and the one from 0.3.3 is only a config.json.
- Four runs with their profiles, which `vlatune tune` of version 0.1.0 wrote on arm.py.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import edit_json, run_json, stored_episodes, unpack_fixtures
from observations import observation
from safetensors.torch import load_file, save_file

import vlatune
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import UnsupportedVariantError
from vlatune.models.pi.family import PiFamily
from vlatune.models.pi.processor import PiProcessor
from vlatune.models.vla.serialize import Serializer
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions

PREPROCESSOR = "policy_preprocessor.json"
IMAGES = "observation.images."
BASE_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
STATE_TO_TEXT = "pi05_prepare_state_tokenizer_processor_step"
# The model and the environment of each run that version 0.1.0 wrote.
OLD_RUNS = {
    "state": ("0.4.4-pi05", "arm.py:SquareArm"),
    "wide": ("0.4.2-pi0", "arm.py:Arm"),
    "square": ("0.4.2-pi0", "arm.py:SquareArm"),
    "unchanged": ("0.5.0-pi05", "arm.py:Arm"),
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vintages")
    return unpack_fixtures(folder, "upstream/lerobot-vintages.tar.xz")


@pytest.fixture(autouse=True)
def in_working_folder(unpacked, tmp_path):
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)


def error_from_upstream(model, case_folder=None):
    """Return the largest difference from the stored actions, as a share of the largest action."""
    case = dict(np.load(Path(case_folder or model, "case.npz")))
    images = {key.split()[1]: case[key] for key in case if key.startswith("camera ")}
    obs = vlatune.Observation(case["state"], images, case["prompt"].tolist())
    actions = vlatune.load(model, "cpu").sample(obs, int(case["N"]), noise=case["noise"])
    return np.abs(actions - case["actions"]).max() / np.abs(case["actions"]).max()


def write_card(checkpoint, lines):
    Path("card.toml").write_text(f"checkpoint = '{checkpoint}'\n{lines}")
    return "card.toml"


def edit_step(folder, name, **values):
    def change(content):
        (step,) = [step for step in content["steps"] if step["registry_name"] == name]
        step["config"].update(values)

    edit_json(Path(folder, PREPROCESSOR), change)


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


def read_processing(folder):
    """Read a checkpoint as vlatune's own pi family does, with no turning to lerobot's classes."""
    return PiFamily().read_config(CheckpointFolder(str(folder)), ModelCard(checkpoint=str(folder)))


# Which release trained it


@pytest.mark.parametrize("family", ["pi0", "pi05"])
@pytest.mark.parametrize("release", ["0.4.2", "0.4.4", "0.5.0", "0.5.1"])
def test_a_checkpoint_gives_the_actions_of_the_release_that_saved_it(release, family):
    assert error_from_upstream(f"{release}-{family}") < 1e-4


@pytest.mark.parametrize("family", ["pi0", "pi05"])
@pytest.mark.parametrize(("release", "other"), [("0.4.4", "0.5.0"), ("0.5.0", "0.4.4")])
def test_the_card_must_state_a_release_that_the_files_cannot_tell(release, other, family):
    folder = f"{release}-{family}"
    Path(folder, "train_config.json").unlink()
    with pytest.raises(vlatune.InputError, match=r"lerobot_version = .*pip show lerobot"):
        vlatune.load(folder, "cpu")
    assert error_from_upstream(write_card(folder, f"lerobot_version = '{release}'"), folder) < 1e-4
    assert error_from_upstream(write_card(folder, f"lerobot_version = '{other}'"), folder) > 0.01


@pytest.mark.parametrize(("release", "value"), [("0.4.4", "true"), ("0.5.0", "false")])
def test_pad_state_in_prompt_also_tells_the_release(release, value):
    folder = f"{release}-pi05"
    Path(folder, "train_config.json").unlink()
    assert error_from_upstream(write_card(folder, f"pad_state_in_prompt = {value}"), folder) < 1e-4


def test_pad_state_in_prompt_overrules_the_files():
    policy = vlatune.load(write_card("0.4.2-pi05", "pad_state_in_prompt = false"), "cpu")
    state_text = policy.model_input(policy.example("lift")).text.partition("State: ")[2]
    assert len(state_text.partition(";")[0].split()) == 8


def test_check_says_what_trained_it_and_shows_its_padding_as_black():
    facts = run_json("check", "--model", "0.4.2-pi0", "--env", "arm.py:Arm", "--device", "cpu")
    assert facts["trained by"] == "a lerobot before 0.4.3, judging by its files"
    policy = vlatune.load("0.4.2-pi0", "cpu")
    shown = policy.model_input(policy.example("lift", (24, 48))).images["image"]
    assert not shown[:14].any()


def test_an_exports_config_keeps_the_old_padding_and_the_corrections():
    config = read_processing("0.4.2-pi05")
    serializer = Serializer(PiProcessor.STORED_CLASSES)
    Path("tokenizer").mkdir()
    stored = json.loads(json.dumps(serializer.to_plain(config)))
    restored = serializer.from_plain(stored, CheckpointFolder("."))
    assert restored.resize.fill == -255
    assert restored.prompt.state_numbers == 32
    assert list(restored.corrections) == ["padded_state"]
    assert list(restored.non_square_corrections) == ["frame_padding"]


def test_a_pi0_from_lerobot_0_3_is_told_its_age():
    with pytest.raises(vlatune.InputError, match=r"lerobot 0\.3 or older.*Fine-tune"):
        vlatune.load("0.3.3-pi0", "cpu")
    # lerobot's migration script adds the processor files, and keeps the old network.
    shutil.copy("0.3.3-pi0/config.json", "0.4.4-pi0")
    with pytest.raises(vlatune.InputError, match=r"lerobot 0\.3 or older"):
        vlatune.load("0.4.4-pi0", "cpu")


def test_statistics_among_the_weights_also_show_its_age():
    Path("0.4.2-pi0", PREPROCESSOR).unlink()
    statistics = {"unnormalize_outputs.buffer_action.mean": torch.zeros(7)}
    edit_tensors("0.4.2-pi0/model.safetensors", lambda tensors: tensors | statistics)
    with pytest.raises(vlatune.InputError, match=r"lerobot 0\.3 or older"):
        vlatune.load("0.4.2-pi0", "cpu")


# Tensor names


@pytest.mark.parametrize(
    "prefix", ["model._orig_mod.", "_orig_mod.model.", "module.model.", "module._orig_mod.model."]
)
def test_the_names_that_torch_compile_and_ddp_add(prefix):
    def wrap(tensors):
        return {prefix + name.removeprefix("model."): value for name, value in tensors.items()}

    edit_tensors("0.5.1-pi05/model.safetensors", wrap)
    assert error_from_upstream("0.5.1-pi05") < 1e-4


def test_a_tensor_under_two_names_is_refused():
    second = {"module.model.action_out_proj.bias": torch.zeros(32)}
    edit_tensors("0.5.1-pi05/model.safetensors", lambda tensors: tensors | second)
    with pytest.raises(vlatune.InputError, match="holds one tensor twice"):
        vlatune.load("0.5.1-pi05", "cpu")


# Camera slots


def give_cameras(folder, slots, renames, in_statistics):
    """Rewrite a checkpoint's slots, its `rename_map`, and the cameras that its statistics name."""

    def set_slots(config):
        state = config["input_features"]["observation.state"]
        visual = {IMAGES + slot: {"type": "VISUAL", "shape": [3, 56, 56]} for slot in slots}
        config["input_features"] = visual | {"observation.state": state}
        config["empty_cameras"] = sum(slot.startswith("empty") for slot in slots)

    edit_json(folder / "config.json", set_slots)
    rename_map = {IMAGES + old: IMAGES + new for old, new in renames.items()}
    edit_step(folder, "rename_observations_processor", rename_map=rename_map)
    means = {f"{IMAGES}{camera}.mean": torch.zeros(3, 1, 1) for camera in in_statistics}
    (statistics_file,) = folder.glob("policy_preprocessor*.safetensors")
    edit_tensors(statistics_file, lambda tensors: tensors | means)


TWO_OF_THREE = {"top": "base_0_rgb", "wrist": "left_wrist_0_rgb"}


@pytest.mark.parametrize(
    ("slots", "renames", "in_statistics", "cameras"),
    [
        (BASE_SLOTS, TWO_OF_THREE, [], ("top", "wrist")),
        # lerobot once saved the statistics under the data set's names, and now renames them.
        (BASE_SLOTS, TWO_OF_THREE, ["top", "wrist"], ("top", "wrist")),
        (BASE_SLOTS, TWO_OF_THREE, BASE_SLOTS[:2], ("top", "wrist")),
        (BASE_SLOTS, TWO_OF_THREE, BASE_SLOTS, ("top", "wrist", "right_wrist_0_rgb")),
        (BASE_SLOTS, {"wrist": "right_wrist_0_rgb"}, ["wrist"], ("wrist",)),
        (BASE_SLOTS, {}, ["left_wrist_0_rgb"], ("left_wrist_0_rgb",)),
        (("image", "image2"), {"top": "image"}, [], ("top", "image2")),
        (("image", "empty_camera_0"), {"side": "empty_camera_0"}, [], ("image", "side")),
        (("image", "empty_camera_0"), {}, ["image"], ("image",)),
    ],
)
def test_the_slots_that_training_filled_are_used(
    slots, renames, in_statistics, cameras, copy_of, stock
):
    folder = copy_of("pi05 relative").path
    give_cameras(folder, slots, renames, in_statistics)
    policy = vlatune.load(folder, "cpu")
    assert policy.spec.cameras == cameras
    fields = observation(cameras, size=(48, 64), rows=1)
    noise = np.ones((1, *policy.spec.noise_shape), np.float32)
    actions = policy.sample(vlatune.Observation(**fields), 2, noise=noise)
    assert np.abs(actions - stock.Stock(folder).sample(fields, 2, noise)).max() < 1e-4


def test_a_card_may_fill_any_slot_and_is_warned_of_a_camera_that_it_drops(copy_of, caplog):
    folder = copy_of("pi05 relative").path
    renames = {"top": "base_0_rgb", "side": "empty_camera_0"}
    give_cameras(folder, (*BASE_SLOTS, "empty_camera_0"), renames, ["top", "side"])
    card = write_card(folder, "cameras = {right_wrist_0_rgb = 'hand', top = 'head'}")
    assert vlatune.load(card, "cpu").spec.cameras == ("head", "hand")
    assert "trained with the camera side" in caplog.text


# Keys that vlatune does not know


@pytest.mark.parametrize(
    ("key", "value"),
    [("use_visual_memory", True), ("use_proprioceptive_memory", True), ("use_depth", False)],
)
def test_a_config_key_is_never_ignored(key, value):
    edit_json("0.5.1-pi05/config.json", lambda config: config.update({key: value}))
    with pytest.raises(UnsupportedVariantError, match=key):
        read_processing("0.5.1-pi05")


@pytest.mark.parametrize(
    ("folder", "step", "values"),
    [
        ("0.5.1-pi05", STATE_TO_TEXT, {"include_state_in_prompt": False}),
        ("0.5.1-pi05", STATE_TO_TEXT, {"bins": 1024}),
        ("0.5.1-pi05", "tokenizer_processor", {"task_key": "subtask"}),
        ("0.5.1-pi05", "normalizer_processor", {"clip": True}),
        ("0.5.1-pi05", "delta_actions_processor", {"rotation": "compose"}),
        ("0.5.1-pi0", "pi0_new_line_processor", {"ending": "."}),
        ("0.5.1-pi0", "to_batch_processor", {"frames": 2}),
    ],
)
def test_a_steps_key_is_never_ignored(folder, step, values):
    edit_step(folder, step, **values)
    (key,) = values
    with pytest.raises(UnsupportedVariantError, match=key):
        read_processing(folder)


def test_a_key_that_lerobot_does_not_know_either_is_refused_by_name(copy_of, builder):
    copy = copy_of("pi05 relative")
    copy.edit("config.json", lambda config: config.update(use_depth=True))
    with builder.tiny_pi(), pytest.raises(vlatune.InputError, match="use_depth"):
        vlatune.load(copy.path, "cpu")


def test_todays_lerobot_never_stands_in_for_an_old_one(builder):
    edit_step("0.4.2-pi05", "tokenizer_processor", task_key="subtask")
    with builder.tiny_pi(), pytest.raises(vlatune.InputError, match=r"task_key.*before 0\.5"):
        vlatune.load("0.4.2-pi05", "cpu")


def test_visual_memory_under_the_older_tensor_names_reads_its_past_frames(copy_of, builder):
    def older_names(tensors):
        older = "vision_tower.vision_model."
        return {name.replace("vision_tower.", older): value for name, value in tensors.items()}

    copy = copy_of("pi05 relative")
    memory = {"use_visual_memory": True, "memory_frames": 3, "memory_stride": 1}
    copy.edit(
        "config.json", lambda config: config.update(memory, memory_temporal_attention_every=2)
    )
    copy.edit_tensors(older_names)
    Path("old.toml").write_text(Path("wide.toml").read_text().replace("0.4.2-pi0", "copy"))
    with builder.tiny_pi():
        assert vlatune.load(copy.path, "cpu").spec.history == 2
        with pytest.raises(vlatune.InputError, match="now gives the policy the past observations"):
            deploy_profile("old.toml")


def test_real_time_chunking_runs_as_stock_does_on_a_first_chunk(copy_of, stock, caplog):
    copy = copy_of("pi05 relative")
    settings = {"rtc_training_max_delay": 3, "rtc_config": {"enabled": True}}
    copy.edit("config.json", lambda config: config.update(settings))
    policy = vlatune.load(copy.path, "cpu")
    assert "--join rtc" in caplog.text
    fields = observation(policy.spec.cameras, size=(48, 64), rows=1)
    noise = np.ones((1, *policy.spec.noise_shape), np.float32)
    actions = policy.sample(vlatune.Observation(**fields), 2, noise=noise)
    assert np.abs(actions - stock.Stock(copy.path).sample(fields, 2, noise)).max() < 1e-4


# Runs and profiles from before a correction


def resume(run, model=None):
    stored_model, env = OLD_RUNS[run]
    options = {"model": model or stored_model, "env": env, "device": "cpu", "workers": 1}
    vlatune.grid(s=4, N=2, episodes=5, out=run, **options)


def deploy_profile(path):
    return deploy(ServeOptions.parse({"profile": path}))


@pytest.mark.parametrize(
    ("run", "cause"),
    [("state", "pads the state in the prompt to 32"), ("wide", "pads frames that are not square")],
)
def test_a_run_with_other_actions_opens_but_is_neither_resumed_nor_served(run, cause):
    episodes = stored_episodes(run)
    with pytest.raises(vlatune.InputError, match=f"an earlier vlatune.*{cause}.*another --out"):
        resume(run)
    with pytest.raises(vlatune.InputError, match=f"an earlier vlatune.*{cause}.*tune"):
        deploy_profile(f"{run}.toml")
    assert stored_episodes(run) == episodes
    assert run_json("report", run)["runs"]


def test_a_profile_from_before_adapt_to_pi_is_refused_with_that_cause(copy_of):
    Path("aloha/assets/robot").mkdir(parents=True)
    shutil.copy(copy_of("pi0").path / "model.safetensors", "aloha")
    numbers = {"mean": [0.5] * 14, "std": [0.2] * 14}
    statistics = {"norm_stats": {"state": numbers, "actions": numbers}}
    Path("aloha/assets/robot/norm_stats.json").write_text(json.dumps(statistics))
    lines = (
        "tokenizer = 'copy/tokenizer'\ncameras = {base_0_rgb = 'top'}\n"
        "[openpi]\nhorizon = 8\nstate_dim = 14\naction_dim = 14\n"
        "state_in_prompt = false\ndelta_actions = []\nadapt_to_pi = true"
    )
    profile = Path("wide.toml").read_text().replace("0.4.2-pi0", write_card("aloha", lines))
    Path("old.toml").write_text(profile)
    with pytest.raises(vlatune.InputError, match="now applies openpi's adapt_to_pi"):
        deploy_profile("old.toml")


def test_a_run_with_the_same_actions_is_resumed_and_served():
    episodes = stored_episodes("unchanged")
    resume("unchanged")
    assert set(stored_episodes("unchanged")) > set(episodes)
    assert deploy_profile("unchanged.toml").setting.N == 2


def test_a_run_on_square_frames_survives_the_correction_of_their_padding():
    with pytest.raises(vlatune.InputError, match="repeat its tune command"):
        deploy_profile("square.toml")
    episodes = stored_episodes("square")
    model, env = OLD_RUNS["square"]
    tuned = vlatune.tune(
        model=model, env=env, device="cpu", workers=1, s=[4, 8], N=2, budget=10, out="square"
    )
    assert set(stored_episodes("square")) >= set(episodes)
    assert deploy_profile(tuned.profile).frame_size == (24, 24)

    on_libero = Path("square.toml").read_text().replace(env, "libero:long")
    Path("libero.toml").write_text(on_libero)
    assert deploy_profile("libero.toml").setting.N == 2


def test_a_new_run_is_not_told_of_corrections_that_it_already_has():
    shutil.rmtree("wide")
    resume("wide")
    resume("wide")
    with pytest.raises(vlatune.InputError, match="this one: checkpoint was"):
        resume("wide", "0.4.2-pi05")
    with pytest.raises(vlatune.InputError, match="gives other actions"):
        resume("wide", write_card("0.4.2-pi0", "lerobot_version = '0.5.0'"))
