"""GR00T N1.5 and N1.6 against upstream's actions. groot_eagle_cases.py says how they were made.

A case is a tiny checkpoint, with an observation, noise and the actions that upstream gave for them.
A card is the user's TOML file of what a checkpoint's own files do not say.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from groot_eagle_cases import read_case, unpack
from helpers import run_json
from safetensors.torch import load, save
from test_graphs import CpuPool

import vlatune
from vlatune.commands.export import export
from vlatune.models.groot_eagle.data_configs import DATA_CONFIGS
from vlatune.models.vla.acceleration import use_graphs
from vlatune.wire import groot

N16_CASES = [
    "n1.6-libero",
    "n1.6-relative",
    "n1.6-torchvision",
    "n1.6-december",
    "n1.6-past-frames",
]
N15_CASES = ["n1.5-own", "n1.5-lerobot", *(f"n1.5-{name}" for name in DATA_CONFIGS)]
PROCESSOR = "processor_config.json"
METADATA = "experiment_cfg/metadata.json"
LEROBOT_STEPS = "policy_preprocessor.json"
SO100_TABLE = """
[data_config]
video_keys = ["front", "wrist"]
state_keys = ["single_arm", "gripper"]
action_keys = ["single_arm", "gripper"]
state_modes = "min_max"
action_modes = "min_max"
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("groot_eagle"))


@pytest.fixture
def editable(cases, tmp_path):
    """Return a function that copies a checkpoint, beside the folders that it refers to."""

    def copy(name):
        for shared in ("tokenizer", "n1.5-LiberoDataConfigMeanStd"):
            shutil.copytree(cases / shared, tmp_path / shared)
        return shutil.copytree(cases / name, tmp_path / name)

    return copy


def load_policy(checkpoint, card_lines=None):
    """Load a checkpoint with its own card, or with a new one that has these lines."""
    if card_lines is None:
        return vlatune.load(checkpoint / "card.toml", "cpu")
    tokenizer = checkpoint.parent / "tokenizer"
    card = f"checkpoint = '{checkpoint}'\ntokenizer = '{tokenizer}'\n{card_lines}"
    Path("card.toml").write_text(card)
    return vlatune.load("card.toml", "cpu")


def set_json(file, keys, value):
    """Set the value that a path of keys leads to in a JSON file."""
    document = json.loads(file.read_text())
    section = document
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    file.write_text(json.dumps(document))


def edit_tensors(checkpoint, change):
    file = checkpoint / "model.safetensors"
    file.write_bytes(save(change(load(file.read_bytes()))))


@pytest.mark.parametrize("name", N16_CASES + N15_CASES)
def test_a_batch_has_the_actions_that_upstream_gives_each_row_alone(name, cases, caplog):
    assert read_case(cases / name).error_of(load_policy(cases / name)) < 1e-5
    assert "ignores" not in caplog.text


@pytest.mark.parametrize("name", ["n1.6-relative", "n1.5-lerobot"])
def test_the_cases_notice_a_wrong_prompt_image_or_state(name, cases):
    policy = load_policy(cases / name)
    case = read_case(cases / name)
    images = case.obs.images
    changes = [
        {"prompt": [f"{prompt} a" for prompt in case.obs.prompt]},
        {"images": dict(zip(images, reversed(images.values()), strict=True))},
        {"state": case.obs.state / 2},
    ]
    for change in changes:
        changed = case._replace(obs=dataclasses.replace(case.obs, **change))
        assert changed.error_of(policy) > 1e-4


@pytest.mark.parametrize("name", ["n1.6-relative", "n1.5-own"])
def test_the_samples_of_a_row_share_its_prefix(name, cases):
    policy = load_policy(cases / name)
    case = read_case(cases / name)
    noise = np.stack([-case.noise, case.noise], axis=1)
    samples = policy.sample(case.obs, case.N, noise=noise, samples=2)
    np.testing.assert_allclose(samples[:, 1], case.actions, atol=1e-4)


@pytest.mark.parametrize("name", ["n1.6-relative", "n1.5-so100"])
def test_bf16_stays_close_to_upstreams_fp32(name, cases):
    policy = vlatune.load(cases / name / "card.toml", "cpu", "bf16")
    assert 1e-5 < read_case(cases / name).error_of(policy) < 5e-2


@pytest.mark.parametrize("name", ["n1.6-december", "n1.5-so100"])
def test_a_cuda_graph_serves_other_prompts_and_frames_of_its_shapes(name, cases, monkeypatch):
    monkeypatch.setattr("vlatune.models.vla.backend.WARM_PROMPT_WORDS", [])
    eager = load_policy(cases / name)
    policy = load_policy(cases / name)
    pool = CpuPool()
    use_graphs(policy, pool)
    noise = np.ones((1, *policy.spec.noise_shape))
    captures = []
    # For N1.6, turning the frame changes the patches' positions, and the prompt moves the images.
    for prompt, size in [("a b", (60, 80)), ("a", (80, 60))]:
        obs = policy.example(prompt, size)
        expected = eager.sample(obs, 2, noise=noise)
        np.testing.assert_allclose(policy.sample(obs, 2, noise=noise), expected, atol=1e-5)
        captures.append(pool.captures)
    assert captures[0] == captures[1] > 0


@pytest.mark.parametrize("name", ["n1.6-relative", "n1.5-single_panda_gripper"])
def test_actions_survive_the_round_trip_that_rtc_makes(name, cases):
    processor = load_policy(cases / name).processor
    case = read_case(cases / name)
    state = torch.from_numpy(case.obs.state)
    normalized = processor.to_model_units(torch.from_numpy(case.actions), state)
    actions = processor.to_robot_units(normalized, state).numpy()
    # Rebuilding a rotation from its two rows can move them outside the range that is clipped to.
    is_exact = np.ones(actions.shape[-1], bool)
    if name == "n1.6-relative":
        is_exact[6:12] = False
    np.testing.assert_allclose(actions[..., is_exact], case.actions[..., is_exact], atol=1e-5)


def test_n16_asks_about_the_letterbox_where_its_files_cannot_tell(cases):
    checkpoint = cases / "n1.6-relative"
    undecided = load_policy(checkpoint, "")
    assert undecided.spec.needs_square_frames
    with pytest.raises(vlatune.InputError, match=r"60 by 80.*`letterbox = true` if LetterBoxPad"):
        read_case(checkpoint).error_of(undecided)
    unpadded = load_policy(checkpoint, "letterbox = false")
    assert read_case(checkpoint).error_of(unpadded) > 1e-3
    padded = load_policy(checkpoint)
    assert padded.preprocessing_fingerprint() != unpadded.preprocessing_fingerprint()


def test_n16_asks_for_its_past_frames_and_starts_an_episode_without_them(cases):
    policy = load_policy(cases / "n1.6-past-frames")
    assert policy.spec.history_lags == (3,)
    case = read_case(cases / "n1.6-past-frames")
    first = dataclasses.replace(case.obs, past=())
    repeated = dataclasses.replace(first, past=(first,))
    actions = policy.sample(first, case.N, noise=case.noise)
    assert np.array_equal(actions, policy.sample(repeated, case.N, noise=case.noise))
    assert np.abs(actions - case.actions).max() > 1e-3
    assert next(iter(policy.model_input(case.obs).images)) == "top 3 steps before"


def test_a_libero_fine_tune_of_n16_needs_no_embodiment_but_any_other_does(editable):
    checkpoint = editable("n1.6-libero")
    configs = json.loads((checkpoint / PROCESSOR).read_text())["processor_kwargs"]
    statistics = json.loads((checkpoint / "statistics.json").read_text())

    def add_robot(tag):
        keys = ["processor_kwargs", "modality_configs", tag]
        set_json(checkpoint / PROCESSOR, keys, configs["modality_configs"]["libero_panda"])
        set_json(checkpoint / "statistics.json", [tag], statistics["libero_panda"])

    add_robot("gr1")
    policy = load_policy(checkpoint)
    assert (policy.spec.horizon, policy.spec.s, policy.spec.N) == (16, 8, 4)
    add_robot("new_embodiment")
    with pytest.raises(vlatune.InputError, match="one of: libero_panda, gr1, new_embodiment"):
        load_policy(checkpoint)
    chosen = load_policy(checkpoint, "embodiment = 'libero_panda'")
    assert read_case(checkpoint).error_of(chosen) < 1e-5


def test_a_table_or_nvidias_own_spelling_can_name_the_data_config(cases):
    checkpoint = cases / "n1.5-so100_dualcam"
    by_table = load_policy(checkpoint, SO100_TABLE)
    assert by_table.checkpoint_hash() == load_policy(checkpoint).checkpoint_hash()
    for old, new in [('"front", "wrist"', '"wrist", "front"'), ('"min_max"', '"mean_std"')]:
        changed = load_policy(checkpoint, SO100_TABLE.replace(old, new))
        assert changed.checkpoint_hash() != by_table.checkpoint_hash()

    checkpoint = cases / "n1.5-LiberoDataConfig"
    card = "data_config = 'examples.Libero.custom_data_config:LiberoDataConfig'"
    assert read_case(checkpoint).error_of(load_policy(checkpoint, card)) < 1e-5


@pytest.mark.parametrize(
    ("name", "card_lines", "message"),
    [
        ("n1.5-LiberoDataConfig", "", "groups: LiberoDataConfig, LiberoDataConfigMeanStd\\. "),
        ("n1.5-so100", "data_config = 'so100_dualcam'", "video 'front'.*has only: webcam"),
        ("n1.5-so100", "data_config = 'mine:BridgeDataConfig'", r"a \[data_config\] table"),
        ("n1.5-so100", "letterbox = true", "'letterbox' does not apply to GR00T N1.5"),
        ("n1.5-own", SO100_TABLE + "crop = 1", "data_config: .*key 'crop'"),
        ("n1.5-own", SO100_TABLE.replace('"min_max"', '"minmax"'), "mode 'minmax'"),
        ("n1.5-own", SO100_TABLE.replace('"min_max"', "{gripper = 'q99'}"), "one mode for each"),
        ("n1.5-own", SO100_TABLE.replace("min_max", "sin_cos"), "only a state can have"),
        ("n1.5-own", SO100_TABLE.replace("min_max", "rotation_6d"), "rotation_type None"),
        ("n1.5-own", SO100_TABLE + "libero_gripper = 3", "libero_gripper"),
        ("n1.5-lerobot", "cameras = {front = 'top'}", "must name all of front, wrist"),
        ("n1.6-torchvision", "letterbox = false", "always pads"),
    ],
    ids=range(12),
)
def test_a_card_that_does_not_fit_is_refused_with_the_fix(name, card_lines, message, cases):
    with pytest.raises(vlatune.InputError, match=message):
        load_policy(cases / name, card_lines)


ROBOT = ["processor_kwargs", "modality_configs", "new_embodiment"]
DROID_ACTIONS = ["oxe_droid", "modalities", "action"]


@pytest.mark.parametrize(
    ("name", "file", "keys", "value", "message"),
    [
        ("n1.6-relative", PROCESSOR, ["processor_kwargs", "sharpen"], True, "key 'sharpen'"),
        ("n1.6-relative", PROCESSOR, [*ROBOT, "state", "delta_indices"], [-5, 0], r"\[-5, 0\]"),
        ("n1.6-relative", PROCESSOR, [*ROBOT, "state", "skip_keys"], ["eef"], "'skip_keys'"),
        (
            "n1.6-relative",
            PROCESSOR,
            [*ROBOT, "action", "action_configs", 1, "rep"],
            "REL_XYZ_ROT6D",
            "action representation 'REL_XYZ_ROT6D'",
        ),
        (
            "n1.6-relative",
            PROCESSOR,
            [*ROBOT, "action", "delta_indices"],
            list(range(12)),
            "cover 10 actions, but its chunks have 12",
        ),
        ("n1.6-relative", "config.json", ["use_alternate_vl_dit"], False, "runs only True"),
        ("n1.6-relative", "config.json", ["select_layer"], 4, "lacks the tensor .*layers.3"),
        ("n1.6-relative", "config.json", ["select_layer"], -1, "not a positive whole number"),
        ("n1.5-so100", "config.json", ["backbone_cfg", "project_to_dim"], 1536, "project_to_dim"),
        (
            "n1.5-so100",
            "config.json",
            ["action_head_cfg", "diffusion_model_cfg", "activation_fn"],
            "geglu",
            "activation_fn to 'geglu'",
        ),
        (
            "n1.5-oxe_droid",
            METADATA,
            [*DROID_ACTIONS, "eef_rotation_delta", "rotation_type"],
            "euler_angles_rpy",
            "converts the action eef_rotation_delta",
        ),
        ("n1.5-lerobot", "config.json", ["use_memory"], True, "'use_memory'.*that trained it"),
        (
            "n1.5-lerobot",
            LEROBOT_STEPS,
            ["steps", 2, "config", "state_horizon"],
            2,
            "state_horizon to 2",
        ),
        ("n1.5-lerobot", "config.json", ["base_model_path"], "/gone", "name it with `base`"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_variant_is_refused_with_its_cause(name, file, keys, value, message, editable):
    checkpoint = editable(name)
    set_json(checkpoint / file, keys, value)
    with pytest.raises(vlatune.InputError, match=message):
        load_policy(checkpoint)


def test_a_key_that_nvidias_code_ignores_is_reported(editable, caplog):
    checkpoint = editable("n1.6-libero")
    set_json(checkpoint / "config.json", ["dropout_per_robot"], {"mine": 1.0})
    load_policy(checkpoint)
    assert "vlatune ignores, as NVIDIA's released code does: dropout_per_robot" in caplog.text


def test_lerobots_fine_tune_of_nvidias_base_needs_no_download(editable):
    checkpoint = editable("n1.5-lerobot")
    set_json(checkpoint / "config.json", ["base_model_path"], "nvidia/GR00T-N1.5-3B")
    with pytest.raises(vlatune.InputError, match=r"lacks the tensor .*layers\.2\."):
        load_policy(checkpoint)  # that model has 12 language layers, and this one 2


def test_siglips_shorter_tensor_names_are_read(editable):
    checkpoint = editable("n1.5-lerobot")
    doubled = "vision_model.vision_model"
    edit_tensors(
        checkpoint, lambda old: {name.replace(doubled, "vision_model"): old[name] for name in old}
    )
    assert read_case(checkpoint).error_of(load_policy(checkpoint)) < 1e-5


def test_a_lora_adapter_is_merged_and_never_takes_the_statistics_of_its_base(editable):
    base = editable("n1.5-so100")
    adapter = base.with_name("adapter")
    shutil.copytree(base / "experiment_cfg", adapter / "experiment_cfg")
    shutil.copy(base / "card.toml", adapter)
    layer = "action_head.model.transformer_blocks.0.attn1.to_q"
    down, up = torch.randn(2, 32, 2, generator=torch.Generator().manual_seed(0))
    factors = {"lora_A": down.T.contiguous(), "lora_B": up.clone()}
    tensors = {f"base_model.model.{layer}.{name}.weight": factors[name] for name in factors}
    (adapter / "adapter_model.safetensors").write_bytes(save(tensors))
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    # The base loses what the adapter adds, so together they are the model that upstream ran.
    weight = f"{layer}.weight"
    edit_tensors(base, lambda old: old | {weight: old[weight].float() - up @ down.T})
    (base / METADATA).unlink()

    with pytest.raises(vlatune.InputError, match=r"Copy the config\.json of"):
        load_policy(adapter)
    shutil.copy(base / "config.json", adapter)
    assert read_case(base).error_of(load_policy(adapter)) < 1e-4


def test_another_tokenizer_and_a_prompt_with_the_image_token_are_refused(editable):
    checkpoint = editable("n1.5-so100")
    policy = load_policy(checkpoint)
    with pytest.raises(vlatune.InputError, match="reserves for its images"):
        policy.sample(policy.example("see <IMG_CONTEXT>"), 1)
    file = checkpoint.parent / "tokenizer/tokenizer_config.json"
    file.write_text(file.read_text().replace("<IMG_CONTEXT>", "<|image_pad|>"))
    with pytest.raises(vlatune.InputError, match="has no token <IMG_CONTEXT>"):
        load_policy(checkpoint)


@pytest.mark.parametrize(
    ("name", "kind", "state_encoding"),
    [
        ("n1.6-relative", "GR00T N1.6 (NVIDIA", "state 0 to 2 as sines and cosines"),
        ("n1.5-single_panda_gripper", "GR00T N1.5 (NVIDIA", "state 3 to 6 (quaternion)"),
    ],
)
def test_check_runs_and_describes_the_checkpoint(name, kind, state_encoding, cases):
    findings = run_json("check", "--model", cases / name / "card.toml")
    assert findings["kind"].startswith(kind)
    assert state_encoding in findings["state encoding"]


@pytest.mark.parametrize("name", ["n1.6-libero", "n1.5-LiberoDataConfig"])
def test_groots_protocol_gets_nvidias_groups_and_gripper(name, cases):
    policy = load_policy(cases / name)
    case = read_case(cases / name)
    actions = policy.sample(case.obs, case.N, noise=case.noise)
    reply = groot.write_actions(actions, groot.groups_of(policy.spec), is_flat=False)
    nvidias = np.load(cases / name / "case.npz")["actions"]
    assert list(reply) == ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
    np.testing.assert_allclose(reply["yaw"][..., 0], nvidias[..., 5], atol=1e-4)
    assert np.array_equal(reply["gripper"][..., 0], nvidias[..., 6] > 0.5)


@pytest.mark.parametrize("name", ["n1.6-december", "n1.5-single_panda_gripper"])
def test_an_export_has_upstreams_actions_at_a_shape_that_it_never_saw(name, cases, tmp_path):
    export(str(cases / name / "card.toml"), tmp_path / "onnx")
    exported = vlatune.load(tmp_path / "onnx", "cpu")
    assert exported.spec == load_policy(cases / name).spec
    assert read_case(cases / name).error_of(exported) < 1e-4
