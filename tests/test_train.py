import json
import shutil
from pathlib import Path

import gym_pusht  # noqa: F401  registers the environment
import gymnasium
import numpy as np
import pytest
import torch
from helpers import TESTS, run_cli, run_json

import vlatune
from vlatune.data.demos import Demos
from vlatune.data.sources import read_demos
from vlatune.data.video import write_video
from vlatune.models.small.coordinates import PushTFrame
from vlatune.train.options import TrainOptions
from vlatune.train.run import train

DATASET = TESTS / "fixtures/lerobot_dataset"


def write_forks(path="forks.npz", **changes):
    """Episodes that start anywhere and walk left or right, beside a gripper that never moves."""
    generator = np.random.default_rng(0)
    start, side = generator.uniform(100, 200, (600, 1)), generator.choice([-1, 1], (600, 1))
    x = start + side * np.arange(4)
    arrays = {
        "state": np.stack([x, np.broadcast_to(side * np.arange(4), x.shape)], 2).reshape(-1, 2),
        "action": np.stack([x + side, np.full_like(x, 7)], axis=2).reshape(-1, 2),
        "episode_ends": np.arange(1, 601) * 4,
    }
    np.savez(path, **{key: value for key, value in (arrays | changes).items() if value is not None})
    return path


def train_here(**options):
    return train(TrainOptions.parse({"out": "policy", "steps": 3, **options}), lambda *_: None)


@pytest.mark.unit
def test_the_command_trains_a_policy_in_the_datas_units():
    options = ["--data", write_forks(), "--out", "policy", "--horizon", 4, "--steps", 50]
    assert run_json("train", "--family", "Flow", *options)["model"] == "./policy"
    chunks = vlatune.load("policy").sample(vlatune.Observation(state=[[150, 0]]), samples=50)
    assert np.abs(chunks[..., 0] - 150).max() < 15
    assert chunks[..., 1] == pytest.approx(7, abs=1e-3)


def test_a_policy_learns_what_only_its_camera_and_its_prompt_show():
    generator = np.random.default_rng(0)
    side, word = generator.integers(2, size=(2, 200))
    frames = generator.integers(60, size=(200, 24, 32, 3), dtype=np.uint8)
    frames[side == 1, :, 16:] += 150
    np.savez(
        "seen.npz",
        state=generator.normal(size=(400, 1)),
        action=np.repeat(np.stack([side, word], axis=1), 2, axis=0),
        episode_ends=np.arange(1, 201) * 2,
        prompt=np.array(["Go down", "go up"])[word],
        top=frames,
        frame_steps=np.arange(200) * 2 + 1,
    )
    train_here(data="seen.npz", horizon=1, steps=120)
    policy, rows = vlatune.load("policy"), [side.argmin(), side.argmax()] * 2
    prompts = ["go down"] * 2 + ["Go  up"] * 2
    obs = vlatune.Observation(np.zeros((4, 1)), {"top": frames[rows]}, prompts)
    actions = policy.sample(obs, 4, noise=np.zeros((4, 1, 2)))[:, 0]
    assert actions == pytest.approx(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]), abs=0.25)
    with pytest.raises(vlatune.InputError, match="Unknown prompt 'go left'"):
        policy.sample(vlatune.Observation(obs.state, obs.images, ["go left"] * 4))
    train_here(data="seen.npz", camera="None", out="blind")
    assert vlatune.load("blind").spec.cameras == ()


@pytest.mark.unit
def test_the_seed_decides_the_weights():
    data = write_forks()
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train_here(data=data, out=out, seed=seed)
    a, b, c = (vlatune.load(out).checkpoint_hash() for out in "abc")
    assert a == b != c


@pytest.mark.unit
def test_chunks_never_cross_episodes():
    demos = Demos(np.zeros((5, 1)), np.arange(5), np.array([2, 5]))
    expected = [[0, 1, 1], [1, 1, 1], [2, 3, 4], [3, 4, 4], [4, 4, 4]]
    assert demos.chunks(np.arange(5), 3)[..., 0].tolist() == expected


@pytest.mark.unit
def test_a_data_set_that_lerobot_wrote():
    demos = read_demos(str(DATASET))
    steps = [(episode, step) for episode, length in enumerate([4, 6, 3]) for step in range(length)]
    assert demos.state.tolist() == [[episode, step, 7, 8, step / 2] for episode, step in steps]
    assert demos.action.tolist() == [[10 * episode, -step] for episode, step in steps]
    assert (demos.episode_ends.tolist(), demos.rate_hz) == ([4, 10, 13], 10)
    assert demos.prompts_at(np.array([0, 4, 12])) == ["count", "count on", "count"]
    train_here(data=str(DATASET), camera="none", out="told")
    assert vlatune.load("told").shape.prompts == ("count", "count on")


@pytest.mark.unit
@pytest.mark.parametrize("rows", [range(13), [1, 3, 9, 12], [11]])
def test_the_frames_of_a_data_set_that_lerobot_wrote(rows):
    obs = next(
        read_demos(str(DATASET)).observations(np.array(rows), {"a": "film", "b": "still"}, [99])
    )
    colours = np.stack([40 + 80 * obs.state[:, 0], 20 + 40 * obs.state[:, 1]], axis=1)
    assert obs.images["a"][:, 8, 8, :2] == pytest.approx(colours, abs=6)
    assert np.array_equal(obs.images["b"][:, 8, 8, :2], colours)


@pytest.mark.unit
def test_a_version_2_data_set_has_a_video_for_each_episode():
    folder = shutil.copytree(DATASET, Path("data"))
    info = json.loads((folder / "meta/info.json").read_text())
    info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/{episode_index}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info))
    tasks = [json.dumps({"task_index": number, "task": f"task {number}"}) for number in (0, 1)]
    (folder / "meta/tasks.jsonl").write_text("\n".join(tasks))
    (videos := folder / "videos/chunk-000/observation.images.film").mkdir(parents=True)
    write_video(videos / "1.mp4", [np.full((16, 16, 3), 40 * k, np.uint8) for k in range(6)], 10)
    demos = read_demos("data")
    obs = next(demos.observations(np.array([5, 9]), {"film": "film"}, [99]))
    assert obs.images["film"].mean(axis=(1, 2, 3)) == pytest.approx([40, 200], abs=4)
    assert obs.prompt == ["task 1"] * 2
    with pytest.raises(vlatune.InputError, match=r"Cannot read the video .*0\.mp4"):
        next(demos.observations(np.array([0]), {"film": "film"}, [99]))


@pytest.mark.unit
def test_a_data_set_with_missing_steps_is_refused():
    info = shutil.copytree(DATASET, Path("data")) / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"total_frames": 20}))
    with pytest.raises(vlatune.InputError, match=r"holds 13 steps, and meta/info\.json says 20"):
        read_demos("data")


@pytest.mark.unit
def test_push_t_is_as_symmetric_as_the_augmentation_assumes():
    def play(state, actions):
        env = gymnasium.make("gym_pusht/PushT-v0").unwrapped
        env.reset(seed=0)
        env.agent.position, env.block.angle = state[:2].tolist(), state[4].item()
        env.block.position = state[2:4].tolist()
        return [env.step(action.numpy())[1] for action in actions]

    state = torch.tensor([[150.0, 210, 230, 240, 0.5]]).expand(50, 5)
    chunk = torch.linspace(0, 1, 12)[:, None] * torch.tensor([70, 70]) + state[:, None, :2]
    states, chunks = PushTFrame().augment(state, chunk)
    mirrored = int((states != state).any(dim=1).int().argmax())
    assert not torch.equal(states[mirrored], state[0])
    rewards = play(state[0], chunk[0])
    assert np.ptp(rewards) > 0.05
    assert play(states[mirrored], chunks[mirrored]) == pytest.approx(rewards, abs=0.01)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": None, "actions": np.zeros(3)}, "'actions', which must be named 'action'"),
        ({"action": np.zeros((5, 2))}, "state has 2400 steps and action 5"),
        ({"state": np.full((2400, 2), np.nan)}, "NaN or infinite at step 0"),
        ({"state": np.array([{}] * 2400)}, "never unpickled"),
        ({"state": None}, "lacks the array 'state'"),
        ({"top": np.zeros((5, 4, 4, 3), "u1")}, "'top' has 5 frames for 2400 steps"),
        ({"top": np.zeros((2400, 3, 4, 4), "u1")}, r"must be uint8 RGB of shape \[frames, H, W, 3"),
        ({"prompt": np.array(["a", "b"])}, "one in all, one per episode or one per step"),
        ({"episode_ends": np.arange(600) * 4}, "end at the number of steps, 2400"),
    ],
)
def test_bad_data_is_refused(changes, message):
    with pytest.raises(vlatune.InputError, match=f"forks.npz.*{message}"):
        train_here(data=write_forks(**changes))
    assert not Path("policy").exists()


@pytest.mark.unit
def test_data_that_does_not_fit_the_named_environment_is_refused():
    with pytest.raises(vlatune.InputError, match="state size is 3"):
        train_here(data=write_forks(state=np.zeros((2400, 3))), env="pusht")
    train_here(data=write_forks(), env="pusht")  # the agent's position alone


@pytest.mark.unit
def test_a_policy_is_never_overwritten():
    train_here(data=write_forks())
    before = Path("policy/model.safetensors").read_bytes()
    done = run_cli("train", "--data", "forks.npz", "--out", "policy", "--seed", 1)
    assert (done.returncode, "already holds a policy" in done.stderr) == (2, True)
    assert Path("policy/model.safetensors").read_bytes() == before
