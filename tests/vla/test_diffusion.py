"""lerobot's Diffusion Policy as a `--model`, against lerobot's own step-by-step loop."""

import json
import zlib
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from helpers import stored_episodes

import vlatune
from vlatune.flow.noise import Noise


def save(folder, builder, scheduler, has_world):
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies.factory import (
        get_policy_class,
        make_policy_config,
        make_pre_post_processors,
    )

    def span(size):
        return {"min": torch.zeros(size), "max": torch.full((size,), 512.0)}

    inputs = {
        "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
        "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
    }
    if has_world:
        inputs["observation.environment_state"] = PolicyFeature(FeatureType.ENV, (3,))
    config = make_policy_config(
        "diffusion",
        device="cpu",
        input_features=inputs,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        **{"n_obs_steps": 3, "horizon": 8, "n_action_steps": 4, "num_inference_steps": 3},
        **{"down_dims": (16, 32), "crop_shape": (84, 84), "pretrained_backbone_weights": None},
        noise_scheduler_type=scheduler,
    )
    torch.manual_seed(0)
    policy = get_policy_class("diffusion")(config).eval()
    policy.save_pretrained(folder)
    colours = {"mean": torch.tensor([0.9, 0.8, 0.7]), "std": torch.tensor([0.01, 0.02, 0.03])}
    statistics = {
        "observation.state": span(2),
        "observation.environment_state": span(3),
        "action": span(2),
    }
    statistics["observation.image"] = {
        name: values.view(3, 1, 1) for name, values in colours.items()
    }
    processors = make_pre_post_processors(config, dataset_stats=statistics)
    for processor in processors:
        processor.save_pretrained(folder)
    return policy, *processors


@pytest.mark.parametrize(("scheduler", "has_world"), [("DDIM", True), ("DDPM", False)])
def test_a_swept_episode_is_lerobots_own(builder, tmp_path, scheduler, has_world):
    policy, before, after = save(tmp_path / "policy", builder, scheduler, has_world)
    short = tmp_path / "short.py"
    short.write_text(
        "import dataclasses\nfrom vlatune.envs.pusht.env import PushT\n"
        "class Short(PushT):\n    spec = dataclasses.replace(PushT.spec, max_steps=12)"
    )
    result = vlatune.grid(model=tmp_path / "policy", env=f"{short}:Short", s=4, N=3, episodes=1)
    ours = np.frombuffer(stored_episodes(result.run)[0][7], "<f4").reshape(12, 2)

    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos").unwrapped
    (seen, info), draws = env.reset(seed=0), Noise().draws((1, 8, 2), 0, "pusht", 0)
    sample = policy.diffusion.conditional_sample

    def with_our_noise(batch_size, global_cond, noise):
        noise = next(draws)
        generator = torch.Generator().manual_seed(zlib.crc32(noise.tobytes()))
        return sample(batch_size, global_cond, generator, torch.from_numpy(noise))

    with mock.patch.object(policy.diffusion, "conditional_sample", with_our_noise):
        for action in ours:
            batch = {
                "observation.state": torch.tensor(seen["agent_pos"][None]).float(),
                "observation.image": torch.tensor(seen["pixels"][None]).permute(0, 3, 1, 2) / 255,
            }
            if has_world:
                pose = info["block_pose"] % [np.inf, np.inf, 2 * np.pi]
                batch["observation.environment_state"] = torch.tensor(pose[None]).float()
            theirs = after(policy.select_action(before(batch)))
            assert action == pytest.approx(theirs[0].numpy(), abs=2e-3)  # in pixels, of 512
            seen, *_, info = env.step(action.astype(float))

    # The tolerance is tight enough to show the history.
    loaded, noise = vlatune.load(tmp_path / "policy"), np.zeros((1, 8, 2))
    now, then = (
        vlatune.Observation(np.full((1, loaded.spec.state_dim), x), {"image": seen["pixels"][None]})
        for x in (100, 150)
    )
    moved = vlatune.Observation(now.state, now.images, past=[then, then])
    assert np.abs(loaded.sample(moved, noise=noise) - loaded.sample(now, noise=noise)).max() > 0.02


def test_a_config_that_lerobot_cannot_read_or_a_missing_extra_is_explained(builder, monkeypatch):
    save(Path("policy"), builder, "DDIM", has_world=False)
    config = json.loads(Path("policy/config.json").read_text())
    Path("policy/config.json").write_text(json.dumps(config | {"new_option": 1}))
    with pytest.raises(vlatune.InputError, match="new_option"):
        vlatune.load("policy", "cpu")
    Path("policy/config.json").write_text(json.dumps(config))
    monkeypatch.setattr("lerobot.utils.import_utils._require_package_cache", {"diffusers": False})
    with pytest.raises(vlatune.InputError, match=r"diffusers.*lerobot\[diffusion\]"):
        vlatune.load("policy", "cpu")
