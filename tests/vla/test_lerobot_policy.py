"""The adapter for any lerobot policy, against stock lerobot on tiny random checkpoints."""

import functools
import importlib
import json
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import scipy.stats
import torch
from helpers import run_cli, run_grid, stored_episodes
from observations import observation
from safetensors.torch import load_file, save_file

import vlatune
from vlatune.flow.guidance import RtcTarget
from vlatune.flow.noise import Noise
from vlatune.flow.solvers import SolverConfig
from vlatune.models import registry
from vlatune.models.lerobot_policy import family, traits
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions

# These warnings are upstream's own.
pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`", "ignore:To evaluate in the")

PUSHT = {"cameras": ("image",), "is_pusht": True}
MEMORY = {"use_visual_memory": True, "memory_frames": 3, "memory_stride": 2}
MEMORY["memory_temporal_attention_every"] = 1
RECIPES = {
    "smolvla aloha": {"adapt_to_pi_aloha": True, "size": 14},
    "pi05 relative": {"use_relative_actions": True},
    "evo1 gripper": {"binarize_gripper": True, "gripper_threshold": 0.0},
    "act pusht": PUSHT,
    "vqbet": PUSHT,
    "multi_task_dit": PUSHT,
    "pi05 memory": PUSHT | MEMORY,
    "pi05 memory of states": PUSHT | MEMORY | {"use_proprioceptive_memory": True},
}
# Where each flow policy's config keeps N. Wall-X's N is fixed in its code.
N_KEYS = {
    "smolvla": "num_steps",
    "pi0": "num_inference_steps",
    "pi05": "num_inference_steps",
    "eo1": "num_denoise_steps",
    "evo1": "num_inference_timesteps",
    "vla_jepa": "num_inference_timesteps",
}


@pytest.fixture(scope="module")
def tiny():
    module = importlib.import_module("lerobot_policies")
    with module.tiny_networks():
        yield module


@pytest.fixture(scope="module")
def saved(tiny, builder, tmp_path_factory):
    """Return a function that saves a checkpoint once, by its type or its name in RECIPES."""

    def statistics(size, scale=1, shift=0):
        values = builder.statistics(size, size)
        return {
            name: torch.from_numpy(value * scale + (0 if name == "std" else shift))
            for name, value in values.items()
        }

    @functools.cache
    def save(name):
        settings = dict(RECIPES.get(name, {}))
        is_pusht = settings.pop("is_pusht", False)
        if is_pusht or "size" in settings:
            feature = statistics(2, 100, 256) if is_pusht else statistics(settings.pop("size"))
            settings["statistics"] = {"observation.state": feature, "action": feature}
        return tiny.save(tmp_path_factory.mktemp("lerobot"), name.split()[0], **settings)

    return save


def load(model):
    """Load a checkpoint with the adapter, even if one of vlatune's own networks could run it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "FAMILIES", registry.FAMILIES[-1:])
        return vlatune.load(model, "cpu")


@pytest.fixture(scope="module")
def loaded(saved):
    return functools.cache(lambda name: load(saved(name)))


@pytest.fixture
def edited(saved, tmp_path):
    """Return a function that copies a checkpoint, and changes keys of its config.json."""

    def edit(name, **changes):
        path = shutil.copytree(saved(name), tmp_path / "copy")
        config = json.loads((path / "config.json").read_text())
        (path / "config.json").write_text(json.dumps(config | changes))
        return path

    return edit


def inputs_for(policy, samples=None):
    """Return the fields of three observations, the same as an Observation, and their noise."""
    fields = observation(policy.spec.cameras, policy.spec.state_dim, size=(64, 64))
    shape = (3, samples) if samples else (3,)
    noise = np.random.default_rng(0).standard_normal(shape + policy.spec.noise_shape, np.float32)
    return fields, vlatune.Observation(**fields), noise


def assert_same_actions(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


# Parity


@pytest.mark.parametrize(
    "name",
    ["smolvla", "smolvla aloha", "pi0", "pi05 relative", "eo1", "evo1", "evo1 gripper", "vla_jepa"],
)
def test_a_flow_policy_gives_lerobots_actions_at_any_N(tiny, saved, loaded, name):
    policy = loaded(name)
    fields, obs, noise = inputs_for(policy)
    kind = name.split()[0]
    stock_noise = np.float32(2 * scipy.stats.norm.cdf(noise) - 1) if kind == "evo1" else noise
    stock = tiny.StockPolicy(saved(name))
    assert (policy.spec.horizon, policy.spec.s) == (6, 3)
    assert_same_actions(policy.sample(obs, noise=noise), stock.chunks(fields, stock_noise))

    # At N=5, one minus vlatune's time falls just short of 0.2, which is the edge of a bucket.
    stock = tiny.StockPolicy(saved(name), **{N_KEYS[kind]: 5})
    assert_same_actions(policy.sample(obs, 5, noise=noise), stock.chunks(fields, stock_noise), 1e-5)


def test_wall_x_gives_lerobots_actions_in_bf16(tiny, saved, loaded):
    policy = loaded("wall_x")
    fields, obs, noise = inputs_for(policy)
    assert (policy.spec.N, policy.dtype) == (10, torch.bfloat16)
    theirs = tiny.StockPolicy(saved("wall_x")).chunks(fields, noise)
    assert_same_actions(policy.sample(obs, noise=noise), theirs, 5e-3)  # one step of bf16
    with pytest.raises(vlatune.InputError, match="only in bf16"):
        vlatune.load(saved("wall_x"), dtype="fp32")


@pytest.mark.parametrize("name", ["groot lerobot", "groot lerobot relative"])
def test_groot_gives_lerobots_whole_chunk(builder, checkpoint, stock, name):
    reference = stock.Stock(checkpoint(name))
    with builder.groot_backbone(checkpoint("groot libero")):
        policy = load(checkpoint(name))
    fields, obs, noise = inputs_for(policy)
    assert_same_actions(policy.sample(obs, 5, noise=noise), reference.sample(fields, 5, noise))
    assert list(policy.unsupported_knobs()) == ["rtc"]


def test_act_gives_lerobots_actions_and_has_no_sampling_knobs(tiny, saved, edited):
    # torchvision's weights would be downloaded, and the checkpoint already holds them.
    policy = vlatune.load(edited("act", pretrained_backbone_weights="ResNet18_Weights.DEFAULT"))
    fields, obs, _ = inputs_for(policy)
    assert_same_actions(policy.sample(obs), tiny.StockPolicy(saved("act")).chunks(fields))
    assert (policy.spec.horizon, policy.spec.s) == (6, 3)
    assert set(policy.spec.fixed) == {"N", "solver", "noise", "K", "rtc"}

    doubled = {name: frames.repeat(2, 1).repeat(2, 2) for name, frames in obs.images.items()}
    images, _ = policy.model_input(vlatune.Observation(obs.state, doubled))
    assert images["image"].shape == (64, 64, 3)

    one_by_one = policy.sample(obs)
    policy.batches_rows = True  # as on a GPU
    assert_same_actions(policy.sample(obs), one_by_one)


def swept_actions(model, steps, **options):
    """Run `vlatune.grid` for one short episode of Push-T, and return its actions."""
    Path("short.py").write_text(
        "import dataclasses\nfrom vlatune.envs.pusht.env import PushT\n"
        f"class Short(PushT):\n    spec = dataclasses.replace(PushT.spec, max_steps={steps})"
    )
    result = run_grid(model=model, env="short.py:Short", episodes=1, workers=1, **options)
    return np.frombuffer(stored_episodes(result.run)[0][7], "<f4").reshape(steps, 2)


@pytest.mark.parametrize(
    "name", ["act pusht", "pi05 memory", "pi05 memory of states", "vqbet", "multi_task_dit"]
)
@torch.inference_mode()
def test_a_swept_episode_is_lerobots_own(tiny, saved, in_process_workers, name):
    """Stock `select_action` sees every step, and keeps its own history and its own queue."""
    spec = vlatune.load(saved(name)).spec
    knobs = {"N": spec.N} if name.startswith("pi05") else {}
    ours = swept_actions(saved(name), 9, s=spec.s, prompt="push the block", **knobs)

    stock = tiny.StockPolicy(saved(name))
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos").unwrapped
    seen, _ = env.reset(seed=0)
    draws = Noise().draws((1, *spec.noise_shape), 0, "pusht", 0)
    for step, action in enumerate(ours):
        frames = torch.tensor(seen["pixels"][None]).permute(0, 3, 1, 2)
        if not knobs:  # these take frames at the size that they were trained on
            frames = torch.nn.functional.interpolate(frames, 64, mode="bilinear", antialias=True)
        fields = {
            "state": np.float32(seen["agent_pos"][None]),
            "images": {"image": frames.permute(0, 2, 3, 1).numpy()},
            "prompt": ["push the block"],
        }
        options = {}
        if step % spec.s == 0:
            noise = next(draws)
            torch.manual_seed(zlib.crc32(noise.tobytes()))
            options = {"noise": torch.tensor(noise)} if knobs else {}
        theirs = stock.after(stock.policy.select_action(stock.batch(fields, 0), **options))
        assert action == pytest.approx(theirs[0].numpy(), abs=0.01), step  # in pixels, of 512
        seen, *_ = env.step(action.astype(float))


def test_visual_memory_reads_the_past_frames_and_says_why_it_is_slower(saved, caplog):
    policy = vlatune.load(saved("pi05 memory"))
    assert "use_visual_memory" in caplog.text
    assert policy.spec.lags == (4, 2)
    _, obs, noise = inputs_for(policy)
    earlier = obs.take(np.array([1, 2, 0]))
    chunks = [
        policy.sample(vlatune.Observation(obs.state, obs.images, obs.prompt, past), noise=noise)
        for past in ([obs, obs], [earlier, obs], [obs, earlier])
    ]
    assert np.abs(chunks[1] - chunks[0]).max() > 0.1
    assert np.abs(chunks[2] - chunks[0]).max() > 0.1


# Knobs, batches and threads


@pytest.mark.parametrize("name", ["smolvla", "vla_jepa"])
def test_every_solver_approaches_one_solution(loaded, name):
    policy = loaded(name)
    _, obs, noise = inputs_for(policy)
    obs = obs.take(np.array([0]))
    exact = policy.sample(obs, 100, noise=noise[:1])

    def error(N, solver):
        return np.abs(policy.sample(obs, N, solver, noise=noise[:1]) - exact).max()

    for solver in ("midpoint", "heun"):
        assert error(20, solver) < error(1, "euler") / 3
        assert error(2, solver) != error(2, "euler")


@pytest.mark.parametrize("name", ["pi05 relative", "eo1", "evo1", "vla_jepa"])
def test_a_chunk_depends_only_on_its_own_observation_and_noise(loaded, monkeypatch, name):
    policy = loaded(name)
    fields, _, noise = inputs_for(policy, samples=2)
    fields["prompt"][2] = fields["prompt"][0]
    obs = vlatune.Observation(**fields)
    configs = [SolverConfig(2, "euler"), SolverConfig(1, "heun")]
    alone = np.empty((2, 3, 2, 6, 7), np.float32)
    for index, row in np.ndindex(alone.shape[:2]):
        single = obs.take(np.array([row]))
        alone[index, row] = policy.sample(single, *configs[index], noise=noise[[row]], samples=2)
    assert_same_actions(policy.sample(obs, *configs[0], noise=noise[:, 1]), alone[0, :, 1])

    generator_state = torch.get_rng_state()
    mixed = policy.draw_chunks(obs, [configs[0], configs[1], configs[0]], noise).actions
    assert np.array_equal(mixed, alone[[0, 1, 0], [0, 1, 2]])
    assert torch.equal(generator_state, torch.get_rng_state())

    # As on a GPU, the rows that share a prompt now share a call.
    monkeypatch.setattr(policy, "batches_rows", True)
    encoded = []
    encode = policy.encode
    monkeypatch.setattr(policy, "encode", lambda obs: encoded.append(len(obs)) or encode(obs))
    at_each = policy.draw_at_each(obs, configs, noise)
    assert_same_actions(np.stack([chunks.actions for chunks in at_each]), alone)
    assert encoded == [2, 1]


def test_stock_lerobot_is_undisturbed_while_other_threads_sample(tiny, saved, loaded):
    from lerobot.policies.common import flow_matching
    from lerobot.policies.pi05 import modeling_pi05

    policy = loaded("pi05 relative")
    fields, obs, noise = inputs_for(policy)
    stock = tiny.StockPolicy(saved("pi05 relative"), num_inference_steps=2)
    with ThreadPoolExecutor(3) as threads:
        ours = [
            threads.submit(policy.sample, obs.take(np.array([row])), 2, noise=noise[[row]])
            for row in range(3)
        ]
        theirs = stock.chunks(fields, noise)
    assert_same_actions(np.concatenate([future.result() for future in ours]), theirs)
    assert modeling_pi05.euler_integrate is flow_matching.euler_integrate


@pytest.mark.parametrize("name", ["pi05 relative", "evo1", "vla_jepa"])
def test_rtc_steers_a_chunk_to_its_target(loaded, name):
    policy = loaded(name)
    _, obs, noise = inputs_for(policy, samples=2)
    target = policy.sample(obs, noise=noise[:, 1] / 2)
    weights = np.zeros((3, 6), np.float32)
    weights[:, :2] = 1
    configs = [SolverConfig(10, "euler")] * 3
    guided = policy.draw_chunks(obs, configs, noise[:, :1], RtcTarget(target, weights)).actions
    free = policy.draw_chunks(obs, configs, noise[:, :1]).actions
    assert_same_actions(guided[:, 0, :2], target[:, :2], 1e-2)
    assert np.abs(free[:, 0, :2] - target[:, :2]).max() > 0.1


@pytest.mark.parametrize("name", ["smolvla aloha", "evo1 gripper"])
def test_rtc_is_refused_where_the_actions_have_no_inverse(loaded, name):
    with pytest.raises(vlatune.InputError, match="cannot join by rtc: vlatune cannot invert"):
        loaded(name).refuse_unsupported({"join": ["rtc"]})


def test_a_policy_with_its_own_loop_is_repeatable(loaded):
    policy = loaded("multi_task_dit")
    _, obs, noise = inputs_for(policy)
    generator_state = torch.get_rng_state()
    chunks = policy.sample(obs, noise=noise)
    assert torch.equal(generator_state, torch.get_rng_state())
    assert chunks.shape[1] == 7  # the window of 8, less one step in the past
    torch.manual_seed(1)
    rows = np.array([2, 0])
    assert np.array_equal(policy.sample(obs.take(rows), noise=noise[rows]), chunks[rows])
    assert not np.array_equal(policy.sample(obs, noise=-noise), chunks)
    with pytest.raises(vlatune.InputError, match="no N to set: it samples in a loop of its own"):
        policy.sample(obs, 4)


@pytest.mark.parametrize("name", ["xvla", "smolvla"])
def test_an_unlisted_type_runs_by_lerobots_public_interface(tiny, saved, monkeypatch, name):
    monkeypatch.delitem(traits.TRAITS, "smolvla")
    policy = load(saved(name))
    fields, obs, noise = inputs_for(policy)
    stock = tiny.StockPolicy(saved(name))
    torch.manual_seed(zlib.crc32(noise[0].tobytes()))
    theirs = stock.chunks(fields)
    assert_same_actions(policy.sample(obs, noise=noise)[0], theirs[0])


def test_a_loader_that_is_trusted_refuses_a_missing_tensor(edited):
    file = edited("xvla") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors["model.transformer.norm.weight"]
    save_file(tensors, file)
    with pytest.raises(vlatune.InputError, match=r"Missing.*transformer\.norm\.weight"):
        vlatune.load(file.parent)


def test_a_served_setting_shows_no_N_if_the_policy_has_none(saved):
    options = ServeOptions.parse({"model": str(saved("act")), "device": "cpu", "s": 2})
    assert deploy(options).describe_setting() == "s=2"
    assert deploy(ServeOptions.parse({"s": 2, "N": 1})).describe_setting() == "s=2 N=1"


def test_check_describes_the_policy(saved):
    result = run_cli("check", "--model", saved("evo1"))
    assert result.returncode == 0, result.stderr
    assert "evo1, on the classes of lerobot 0.7.1" in result.stdout
    assert "Missing" not in result.stderr


# Loading


def test_a_backbone_needs_no_weights_and_a_card_can_move_it(saved, loaded, edited):
    backbone = shutil.copytree(saved("evo1").parent / "backbone", "moved")
    Path(backbone, "model.safetensors").unlink()
    Path("card.toml").write_text(
        f"checkpoint = '{edited('evo1', vlm_model_name='/gone')}'\nbase = 'moved'\n"
        "cameras = {image = 'top', image2 = 'wrist'}"
    )
    policy = vlatune.load("card.toml")
    _, obs, noise = inputs_for(policy)
    _, original_obs, _ = inputs_for(loaded("evo1"))
    assert policy.spec.cameras == ("top", "wrist")
    expected = loaded("evo1").sample(original_obs, noise=noise)
    assert np.array_equal(policy.sample(obs, noise=noise), expected)

    before = policy.checkpoint_hash()
    with Path(backbone, "config.json").open("a") as file:
        file.write(" ")
    assert policy.checkpoint_hash() != before


def test_renamed_cameras_fill_only_their_slots(tiny, tmp_path):
    renames = {"observation.images.top": "observation.images.camera1"}
    path = tiny.save(tmp_path, "smolvla", ("camera1", "camera2"), renames=renames)
    (statistics_file,) = path.glob("policy_preprocessor*.safetensors")
    statistics = load_file(statistics_file)
    save_file({k: v.clone() for k, v in statistics.items() if "camera2" not in k}, statistics_file)
    policy = load(path)
    fields, obs, noise = inputs_for(policy)
    assert policy.spec.cameras == ("top",)
    theirs = tiny.StockPolicy(path).chunks(fields, noise)
    assert_same_actions(policy.sample(obs, noise=noise), theirs)


OUTPUT = "model.action_out_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(OUTPUT), f"lacks the tensor {OUTPUT}"),
        (lambda tensors: tensors.update(spare=torch.ones(1)), "has the tensor spare"),
        (lambda tensors: tensors.update({OUTPUT: torch.ones(1)}), r"has the shape \[1\]"),
    ],
)
def test_a_missing_or_extra_tensor_is_refused(edited, change, message):
    """lerobot's pi0.5 only prints these errors, and returns random weights."""
    file = edited("pi05 relative") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    with pytest.raises(vlatune.InputError, match=message):
        load(file.parent)


def test_wrapped_tensor_names_load(edited, loaded):
    file = edited("pi05 relative") / "model.safetensors"
    tensors = load_file(file)
    save_file({f"module._orig_mod.{name}": value.clone() for name, value in tensors.items()}, file)
    _, obs, noise = inputs_for(loaded("pi05 relative"))
    expected = loaded("pi05 relative").sample(obs, 1, noise=noise)
    assert np.array_equal(load(file.parent).sample(obs, 1, noise=noise), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temporal_ensemble_coeff": 0.01}, "sets temporal_ensemble_coeff.*set it to null"),
        ({"type": "lingbot_va"}, "keeps a KV cache of the episode"),
        ({"type": "unheard_of"}, "'unheard_of'.* is not registered"),
        ({"new_option": 1}, "new_option"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(edited, changes, message):
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(edited("act", **changes))


def test_an_unlisted_type_with_history_is_refused(saved, monkeypatch):
    monkeypatch.delitem(traits.TRAITS, "vqbet")
    with pytest.raises(vlatune.InputError, match="from the present observation alone"):
        vlatune.load(saved("vqbet"))


def test_missing_statistics_are_refused(edited):
    """lerobot would skip the step, and give actions in the model's units."""
    (file,) = edited("act").glob("policy_postprocessor*.safetensors")
    save_file({}, file)
    with pytest.raises(vlatune.InputError, match="lacks the statistics of action"):
        vlatune.load(file.parent)


def test_a_pi_from_before_the_change_of_padding_is_refused(edited):
    path = edited("pi05 memory")
    Path("card.toml").write_text(f"checkpoint = '{path}'\nlerobot_version = '0.4.4'")
    with pytest.raises(vlatune.InputError, match=r"before 0\.5\.0 trained this checkpoint"):
        load("card.toml")


def test_no_code_from_a_checkpoint_runs(edited):
    path = edited("act", trust_remote_code=True)
    (path / "own_step.py").write_text("open('ran', 'w')")
    file = path / "policy_preprocessor.json"
    pipeline = json.loads(file.read_text())
    pipeline["steps"].append({"class": "own_step.Step", "config": {}})
    file.write_text(json.dumps(pipeline))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        with pytest.raises(vlatune.InputError, match="own_step"):
            vlatune.load(path)
    assert not Path("ran").exists()
    assert "own_step" not in sys.modules


def test_a_checkpoint_chooses_no_module_of_lerobots_to_import(edited):
    file = edited("act") / "policy_postprocessor.json"
    pipeline = json.loads(file.read_text())
    pipeline["steps"].append({"class": "lerobot.scripts.lerobot_info.Step", "config": {}})
    file.write_text(json.dumps(pipeline))
    with pytest.raises(vlatune.InputError, match="imports nothing that a checkpoint names"):
        vlatune.load(file.parent)
    assert "lerobot.scripts.lerobot_info" not in sys.modules


def test_attention_code_on_the_hub_is_refused(edited):
    with pytest.raises(vlatune.InputError, match="someone/kernel, which is code on the hub"):
        vlatune.load(edited("eo1", attn_implementation="someone/kernel"))


def test_a_tokenizers_own_code_is_not_offered_to_the_user(edited, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: "y")
    tokenizer = edited("pi05 relative") / "tokenizer"
    (tokenizer / "own.py").write_text("open('ran', 'w')")
    own = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(own))
    with pytest.raises(vlatune.InputError, match="custom code"):
        load(tokenizer.parent)
    assert not Path("ran").exists()


def test_a_backbones_pickle_is_not_loaded(saved, edited, monkeypatch):
    backbone = shutil.copytree(saved("evo1").parent / "backbone", "pickled")
    torch.save(load_file("pickled/model.safetensors"), "pickled/pytorch_model.bin")
    Path("pickled/model.safetensors").unlink()
    monkeypatch.delitem(traits.TRAITS, "evo1")  # so that lerobot's own loader reads the backbone
    original_load = torch.load
    with pytest.raises(vlatune.InputError, match="pickle"):
        vlatune.load(edited("evo1", vlm_model_name=str(Path(backbone).resolve())))
    assert torch.load is original_load


@pytest.mark.parametrize("version", ["none", "0.8.0"])
def test_a_declined_checkpoint_names_its_cause_and_the_extra(saved, monkeypatch, version):
    monkeypatch.setattr(family, "installed_version", lambda package: version)
    message = rf"use_visual_memory.*needs lerobot 0\.7\.1 \(found: {version}\).*vlatune\[lerobot\]"
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(saved("pi05 memory"))
