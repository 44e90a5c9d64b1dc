"""From raw observation to actions in the robot's units, against stock lerobot at batch 1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from observations import observation
from safetensors.torch import load_file, save_file

import vlatune
from vlatune.flow.solvers import SolverConfig

# Each checkpoint's cameras, and its H, s and N.
EXPECTED = {
    "pi0": (("image", "image2"), 50, 50, 10),
    "pi05": (("image", "image2"), 50, 50, 10),
    "pi0 relative": (("image", "image2"), 12, 6, 10),
    "pi05 relative": (("top", "wrist"), 12, 6, 10),
    "groot libero": (("image", "wrist_image"), 16, 8, 4),
    "groot droid": (("wrist", "exterior"), 24, 24, 4),
    "groot lerobot": (("image", "image2"), 16, 4, 4),
    "groot lerobot new robot": (("top", "wrist"), 20, 10, 4),
    "groot lerobot relative": (("image", "image2"), 16, 8, 4),
}
FAMILIES = ["pi0 relative", "pi05 relative", "groot droid"]


@pytest.fixture
def inputs(stock):
    def inputs(policy, size=(120, 160), samples=()):
        fields = observation(policy.spec.cameras, policy.spec.state_dim, size)
        shape = (3, *samples, *policy.spec.noise_shape)
        noise = np.random.default_rng(1).standard_normal(shape, np.float32)
        return fields, vlatune.Observation(**fields), noise

    return inputs


@pytest.mark.parametrize("name", EXPECTED)
def test_a_mixed_batch_agrees_with_stock(name, checkpoint, stock, inputs):
    policy, reference = vlatune.load(checkpoint(name), "cpu"), stock.Stock(checkpoint(name))
    assert (policy.spec.cameras, policy.spec.horizon, policy.spec.s, policy.spec.N) == EXPECTED[
        name
    ]
    for N, size in [(1, (256, 256)), (2, (240, 320)), (4, (97, 61)), (10, (360, 640))]:
        fields, obs, noise = inputs(policy, size)
        ours, theirs = policy.sample(obs, N, noise=noise), reference.sample(fields, N, noise)
        assert ours.shape == theirs.shape
        assert np.abs(ours - theirs).max() < 1e-4
        assert np.abs(theirs[0] - theirs[1]).max() > 0.1


@pytest.mark.parametrize("N", [3, 7, 49, 100])
def test_groots_time_buckets_are_stocks_at_any_N(N, checkpoint, stock, inputs):
    policy = vlatune.load(checkpoint("groot libero"), "cpu")
    fields, obs, noise = inputs(policy)
    theirs = stock.Stock(checkpoint("groot libero")).sample(fields, N, noise[:1])
    assert np.abs(policy.sample(obs, N, noise=noise)[:1] - theirs).max() < 1e-4


@pytest.mark.parametrize("name", ["pi0", "pi05", "groot lerobot new robot"])
def test_bf16_is_as_close_to_fp32_as_stocks_bf16(name, checkpoint, stock, inputs):
    policy = vlatune.load(checkpoint(name), "cpu", "bf16")
    fields, obs, noise = inputs(policy)
    exact, coarse = (
        stock.Stock(checkpoint(name), bf16=bf16).sample(fields, 4, noise) for bf16 in (False, True)
    )
    ours = policy.sample(obs, 4, noise=noise)
    assert 0 < np.abs(ours - exact).mean() <= np.abs(coarse - exact).mean()


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_and_depths_share_one_prefix(name, checkpoint, inputs, monkeypatch):
    policy = vlatune.load(checkpoint(name), "cpu")
    _, obs, noise = inputs(policy, samples=(4,))
    solver_configs = [SolverConfig(2, "heun"), SolverConfig(3, "midpoint"), SolverConfig(2, "heun")]
    expected = [
        [
            policy.sample(obs.take(np.array([row])), *solver_config, noise=noise[[row], k])[0]
            for k in range(4)
        ]
        for row, solver_config in enumerate(solver_configs)
    ]
    prefixes, encode = [], policy.network.encode_prefix
    monkeypatch.setattr(
        policy.network,
        "encode_prefix",
        lambda *a, **k: prefixes.append(len(a[0])) or encode(*a, **k),
    )
    np.testing.assert_allclose(
        policy.draw_chunks(obs, solver_configs, noise).actions, expected, atol=1e-4
    )
    assert prefixes == [3]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chunk_is_decoded_against_its_own_observation(name, checkpoint, inputs):
    policy = vlatune.load(checkpoint(name), "cpu")
    _, obs, noise = inputs(policy)
    context, x = policy.encode(obs), torch.tensor(noise)
    policy.encode(vlatune.Observation(obs.state + 5, obs.images, obs.prompt))  # a second request
    for t in (1.0, 0.5):
        x = x - policy.velocity(context, x, torch.full((3,), t)) / 2
    np.testing.assert_allclose(
        policy.decode(context, x), policy.sample(obs, 2, noise=noise), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "targets", "retrained", "options"),
    [
        (
            "pi05 relative",
            ["q_proj", "v_proj", "dense"],
            ["action_out_proj"],
            {"alpha_pattern": {"v_proj": 3}},
        ),
        (
            "pi0 relative",
            r".*(expert.*_proj|state_proj)",
            [],
            {"use_rslora": True, "bias": "lora_only"},
        ),
        ("groot lerobot new robot", ["to_q", "to_k", "qkv"], [], {"rank_pattern": {"to_k": 2}}),
    ],
)
def test_a_lora_adapter_is_merged_as_peft_applies_it(
    name, targets, retrained, options, checkpoint, stock, inputs
):
    from peft import LoraConfig

    reference = stock.Stock(checkpoint(name))
    reference.policy.config.pretrained_path = checkpoint(name)
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules=targets, modules_to_save=retrained, **options
    )
    adapted = reference.policy.wrap_with_peft(config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    shutil.copytree(checkpoint(name), "adapter", ignore=shutil.ignore_patterns("model.safetensors"))
    adapted.save_pretrained("adapter")

    policy = vlatune.load("adapter", "cpu")
    fields, obs, noise = inputs(policy)
    ours = policy.sample(obs, 2, noise=noise)
    assert np.abs(ours - reference.sample(fields, 2, noise)).max() < 1e-4
    assert (
        np.abs(ours - vlatune.load(checkpoint(name), "cpu").sample(obs, 2, noise=noise)).max()
        > 0.01
    )


def test_a_prompt_from_before_lerobot_0_5_holds_32_numbers(checkpoint, inputs):
    Path("old.toml").write_text(f"checkpoint = '{checkpoint('pi05')}'\npad_state_in_prompt = true")
    old, new = vlatune.load("old.toml", "cpu"), vlatune.load(checkpoint("pi05"), "cpu")
    obs = inputs(new)[1]
    assert old.model_input(obs).text == new.model_input(obs).text.replace(";", " 128" * 24 + ";")
    assert old.checkpoint_hash() != new.checkpoint_hash()


@pytest.mark.parametrize(
    ("name", "state_in_prompt"), [("pi0", False), ("pi05", False), ("pi05", True)]
)
def test_an_openpi_checkpoint_follows_its_card(
    name, state_in_prompt, checkpoint, builder, stock, inputs
):
    """openpi's transforms, restated in NumPy and Pillow, around lerobot's port of its network."""
    from PIL import Image, ImageOps
    from transformers import AutoTokenizer

    tensors = {
        k.removeprefix("model."): v
        for k, v in load_file(checkpoint(name) / "model.safetensors").items()
    }
    paligemma = "paligemma_with_expert.paligemma"
    tensors[f"{paligemma}.lm_head.weight"] = tensors.pop(
        f"{paligemma}.model.language_model.embed_tokens.weight"
    )
    Path("openpi/assets/me/robot").mkdir(parents=True)
    save_file(tensors, "openpi/model.safetensors")
    numbers = {"state": builder.statistics(32, 5), "actions": builder.statistics(32, 6)}
    stored = json.dumps({"norm_stats": numbers}, default=np.ndarray.tolist)
    Path("openpi/assets/me/robot/norm_stats.json").write_text(stored)
    Path("card.toml").write_text(
        f"checkpoint = 'openpi'\ntokenizer = '{checkpoint(name)}/tokenizer'\n"
        "cameras = {left_wrist_0_rgb = 'wrist', base_0_rgb = 'top'}\n"
        "[openpi]\nhorizon = 10\nstate_dim = 8\naction_dim = 7\n"
        "delta_actions = [0, 1, 2, 3, 4, 5]\n"
        f"state_in_prompt = {json.dumps(state_in_prompt)}"
    )
    policy = vlatune.load("card.toml", "cpu")
    fields, obs, noise = inputs(policy, size=(240, 320))

    def centre_and_unit(key, size):
        mean, std, low, high = (numbers[key][k][:size] for k in ("mean", "std", "q01", "q99"))
        return (mean, std + 1e-6) if name == "pi0" else ((low + high) / 2, (high - low + 1e-6) / 2)

    row, (centre, unit) = 1, centre_and_unit("state", 8)
    state = (fields["state"][row] - centre) / unit
    bins = " ".join(str(int(np.clip(np.floor((x + 1) * 128), -1, 255))) for x in state)
    text = (
        f"Task: Open the top drawer!, State: {bins};\nAction: "
        if state_in_prompt
        else "Open the top drawer!\n"
    )
    tokens = AutoTokenizer.from_pretrained(checkpoint(name) / "tokenizer")(
        text, return_tensors="pt"
    )
    frames = (Image.fromarray(fields["images"][camera][row]) for camera in ("top", "wrist"))
    views = [np.array(ImageOps.pad(frame, (224, 224), Image.BILINEAR)) for frame in frames]
    images = [torch.tensor(view).permute(2, 0, 1)[None] / 127.5 - 1 for view in views]
    network = stock.Stock(checkpoint(name)).policy.model
    network.config.chunk_size = 10
    x = network.sample_actions(
        *(images, [torch.tensor([True])] * 2, tokens.input_ids, tokens.attention_mask.bool()),
        *[torch.tensor(np.pad(state, (0, 24)))[None]] * (name == "pi0"),
        noise=torch.tensor(noise[[row]]),
        num_steps=4,
    )
    centre, unit = centre_and_unit("actions", 7)
    expected = x[0, :, :7].numpy() * unit + centre + np.pad(fields["state"][row, :6], (0, 1))
    # torch's resize is Pillow's to one grey level, and that level shows at about 1e-4.
    assert np.abs(policy.model_input(obs.take([row])).images["top"] - np.int16(views[0])).max() <= 1
    assert np.abs(policy.sample(obs, 4, noise=noise)[row] - expected).max() < 5e-4
