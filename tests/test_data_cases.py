"""Data in the forms that other tools write: openpi's, NVIDIA's, and hand-made `.npz` files."""

import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import run_cli

import vlatune
from vlatune.commands.spread import run_spread
from vlatune.data.sources import read_demos
from vlatune.data.video import write_video
from vlatune.spec import ModalityGroups
from vlatune.sweep.options import SpreadOptions

pytestmark = pytest.mark.unit

STEPS = 6  # in two episodes of three steps
SHADES = [20, 60, 100, 140, 180, 220]  # the red of each step's frame
STATE = np.arange(STEPS)[:, None] + np.array([0, 10, 20, 30])
ACTION = -STATE[:, :3]
GROUPS = {
    "state": {
        "gripper": {"start": 0, "end": 1},
        "leg": {"start": 1, "end": 2},
        "arm": {"start": 2, "end": 4},
    },
    "action": {"gripper": {"start": 0, "end": 1}, "arm": {"start": 1, "end": 3}},
}


def frame(red):
    return np.full((16, 16, 3), (red, 0, 250), np.uint8)


def encode(image, kind="JPEG"):
    file = io.BytesIO()
    PIL.Image.fromarray(image).save(file, kind)
    return file.getvalue()


def image_column(shades):
    return [{"bytes": encode(frame(red), "PNG"), "path": "frame.png"} for red in shades]


def write_data_set(columns, modality=None, videos=(), rows=(0, 1, 2)):
    """Write version 2.0's layout to ./data. `rows` is the order of each episode's rows."""
    columns = {"episode_index": [0, 0, 0, 1, 1, 1], "task_index": [0, 0, 0, 1, 1, 1]} | columns
    features = {name: {"dtype": "image" if "image" in name else "float32"} for name in columns}
    table = pyarrow.table({name: list(values) for name, values in columns.items()})
    Path("data/data/chunk-000").mkdir(parents=True)
    for episode in (0, 1):
        episode_rows = table.take([3 * episode + row for row in rows])
        pyarrow.parquet.write_table(episode_rows, f"data/data/chunk-000/episode_{episode}.parquet")
    info = {
        "fps": 10,
        "total_frames": STEPS,
        "chunks_size": 1000,
        "video_path": "videos/{video_key}/{episode_index}.mp4",
        "features": features | {name: {"dtype": "video"} for name in videos},
    }
    Path("data/meta").mkdir()
    Path("data/meta/info.json").write_text(json.dumps(info))
    tasks = [{"task_index": 0, "task": "push"}, {"task_index": 1, "task": "pull"}]
    Path("data/meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    if modality is not None:
        Path("data/meta/modality.json").write_text(json.dumps(modality))


def write_npz(path="demos.npz", **changes):
    arrays = {"state": STATE, "action": ACTION, "episode_ends": [3, 6]} | changes
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, **{name: values for name, values in arrays.items() if values is not None})
    return path


def colors(demos, camera):
    return np.array([image[8, 8] for image in demos.frames(camera, np.arange(len(demos)))])


def train(data, *options):
    return run_cli("train", "--data", data, "--out", "policy", "--steps", 1, "--width", 8, *options)


class Watcher(vlatune.FlowBackend):
    """Keeps the observation that it was given, and acts with its state's negative."""

    def __init__(self, **changes):
        groups = ModalityGroups(state={"arm": 2, "gripper": 1}, action={"arm": 2, "gripper": 1})
        spec = vlatune.PolicySpec(horizon=1, action_dim=3, s=1, N=1, state_dim=3, groups=groups)
        self.spec = dataclasses.replace(spec, **changes)

    def encode(self, obs):
        self.obs = obs
        return torch.from_numpy(obs.state[:, None, :3])

    def velocity(self, state, x, t):
        return x

    def decode(self, state, x):
        return -state.expand_as(x)


def spread(policy):
    options = SpreadOptions.parse({"data": "data", "samples": 2, "N": 1})
    result, _ = run_spread(options, policy, lambda *_: None)
    return result.rows[0]


@pytest.mark.parametrize(
    "state_columns",
    [{"state": STATE}, {"gripper_position": STATE[:, 3], "joint_position": STATE[:, :3]}],
)
def test_openpis_columns_are_read(state_columns):
    images = {"image": image_column(SHADES), "wrist_image": image_column(SHADES[::-1])}
    write_data_set(state_columns | images | {"actions": ACTION, "frame_index": [0, 1, 2] * 2})
    policy = Watcher(groups=None, state_dim=4, cameras=("image", "image2"))
    assert spread(policy).open_loop_error == 0
    assert policy.obs.state.tolist() == STATE.tolist()
    assert policy.obs.images["image"][:, 0, 0].tolist() == [[red, 0, 250] for red in SHADES]
    assert policy.obs.images["image2"][:, 0, 0, 0].tolist() == SHADES[::-1]
    assert train("data").returncode == 0


@pytest.mark.parametrize(
    ("order", "rows"),
    [
        ({"index": range(STEPS)}, (2, 0, 1)),
        ({"timestamp": [0.1, 0.2, 0.3] * 2}, (2, 0, 1)),  # NVIDIA's do not start at 0
        ({}, (0, 1, 2)),
    ],
)
def test_nvidias_data_has_no_frame_index_and_lists_videos_that_it_lacks(order, rows):
    write_data_set(
        {"observation.state": STATE, "action": ACTION} | order,
        modality={"video": {"ego_view": {}}},
        videos=["observation.images.egoview", "observation.images.ego_view"],
        rows=rows,
    )
    videos = Path("data/videos/observation.images.ego_view")
    videos.mkdir(parents=True)
    write_video(videos / "0.mp4", map(frame, SHADES[:3]), 10)
    write_video(videos / "1.mp4", map(frame, SHADES[3:]), 10)
    demos = read_demos("data")
    assert demos.state.tolist() == STATE.tolist()
    assert demos.episode_ends.tolist() == [3, 6]
    assert colors(demos, "ego_view")[:, 0] == pytest.approx(SHADES, abs=8)
    assert train("data").returncode == 0
    assert vlatune.load("policy").spec.cameras == ("ego_view",)


def test_a_truncated_parquet_file_and_a_missing_column_are_named():
    write_data_set({"observation.state": STATE, "action": ACTION})
    file = Path("data/data/chunk-000/episode_1.parquet")
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(file).drop(["action"]), file)
    with pytest.raises(vlatune.InputError, match=r"episode_1\.parquet has no column 'action'"):
        read_demos("data")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(vlatune.InputError, match=r"cannot read data/chunk-000/episode_1\.parquet"):
        read_demos("data")


def test_groups_are_put_in_the_policys_order():
    action = -STATE[:, [0, 2, 3]]
    write_data_set({"observation.state": STATE, "action": action}, GROUPS)
    policy = Watcher()
    assert spread(policy).open_loop_error == 0
    assert policy.obs.state.tolist() == [[20 + step, 30 + step, step] for step in range(STEPS)]


def test_a_group_may_lie_in_other_columns():
    state = {
        "arm": {"original_keys": ["x", "y"]},
        "gripper": {"original_key": "hand", "start": 1, "end": 2},
    }
    columns = {"x": STATE[:, 3], "y": STATE[:, 2], "hand": STATE, "index": range(STEPS)}
    columns |= {"observation.state": STATE, "action": ACTION}
    write_data_set(columns, GROUPS | {"state": state}, rows=(2, 0, 1))
    policy = Watcher()
    spread(policy)
    assert policy.obs.state.tolist() == STATE[:, [3, 2, 1]].tolist()


@pytest.mark.parametrize("has_groups", [True, False])
def test_the_video_keys_name_the_cameras(has_groups):
    columns = {
        "observation.state": STATE,
        "action": ACTION,
        "observation.images.front": image_column([1] * STEPS),
        "observation.images.side": image_column([2] * STEPS),
    }
    video = {
        "wrist": {"original_key": "observation.images.front"},
        "front": {"original_key": "observation.images.side"},
    }
    write_data_set(columns, GROUPS | {"video": video})
    changes = {} if has_groups else {"groups": None, "state_dim": 4}
    policy = Watcher(cameras=("wrist", "front"), **changes)
    spread(policy)
    reds = {name: frames[0, 0, 0, 0] for name, frames in policy.obs.images.items()}
    # A policy with no groups was trained on the features' own names.
    assert reds == {"wrist": 1, "front": 2 if has_groups else 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"state": {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}}},
            "lacks gripper",
        ),
        ({"action": {}}, "policy's action has the groups arm, gripper.*it has none"),
        (
            {"action": {"arm": {"start": 0, "end": 1}, "gripper": {"start": 1, "end": 3}}},
            "'arm' has size 2 in the policy, and 1 in the data's",
        ),
        ({"state": {"arm": {"start": 1, "end": 9}, "gripper": {}}}, "from 1 to 9.*has 4 numbers"),
        ({"state": {"arm": {"original_key": "joints"}, "gripper": {}}}, "no column 'joints'"),
        ({"state": ["arm", "gripper"]}, r"meta/modality\.json cannot be read"),
    ],
)
def test_groups_that_cannot_be_matched_are_refused(changes, message):
    write_data_set({"observation.state": STATE, "action": ACTION}, GROUPS | changes)
    with pytest.raises(vlatune.InputError, match=message):
        spread(Watcher())


def padded_rows(files):
    return np.array([list(file.ljust(2000, b"\0")) for file in files], np.uint8)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("pack", [np.array, padded_rows])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_encoded_frames_are_used(kind, pack, save):
    save("demos.npz", state=STATE, top=pack([encode(frame(red), kind) for red in SHADES]))
    expected = np.array([[red, 0, 250] for red in SHADES])
    assert colors(read_demos("demos.npz"), "top") == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("shape", [(STEPS, 16, 12), (STEPS, 16, 12, 1)])
def test_gray_frames_are_used(shape):
    gray = np.repeat(np.array(SHADES, np.uint8), 16 * 12).reshape(shape)
    assert train(write_npz(top=gray)).returncode == 0
    assert vlatune.load("policy").spec.cameras == ("top",)
    assert colors(read_demos("demos.npz"), "top").tolist() == [[shade] * 3 for shade in SHADES]


class LeavesATrace:
    """Creates a file if it is unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.array([LeavesATrace()] * STEPS), "never unpickled"),
        (np.zeros((STEPS, 16, 16), np.float32), "it is float32"),
        (np.zeros((4, 16, 16), np.uint8), "one row for each of the 6 steps"),
        (np.frombuffer(encode(frame(0)) * STEPS, np.uint8), "one row for each of the 6 steps"),
        (np.array([encode(frame(0))] * 5 + [b""]), "not a complete JPEG or PNG"),
    ],
)
def test_frames_that_cannot_be_read_are_refused_unless_they_are_left_out(frames, message):
    done = train(write_npz(top=frames))
    assert done.returncode == 2
    assert "the camera 'top'" in done.stderr
    assert message in " ".join(done.stderr.split())
    assert train("demos.npz", "--camera", "none").returncode == 0
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["task", "instruction", "language_instruction"])
def test_prompts_are_found_under_their_usual_names(name):
    assert train(write_npz(**{name: ["push", "pull"]})).returncode == 0
    assert vlatune.load("policy").shape.prompts == ("pull", "push")
    assert read_demos("demos.npz").prompts_at(np.array([2, 3])) == ["push", "pull"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"task": np.array([LeavesATrace()] * 2)}, "'task' holds Python objects"),
        ({"task": ["a", "b", "c"]}, "task must be strings: one in all"),
        ({"tasks": ["a", "b"], "task_index": [1, 1, 1, 0, 0, 0]}, "'tasks'.*name it 'prompt'"),
    ],
)
def test_prompts_that_cannot_be_read_are_refused(arrays, message):
    with pytest.raises(vlatune.InputError, match=message):
        read_demos(write_npz(**arrays))
    assert not Path("unpickled").exists()


def test_train_names_the_arrays_that_it_does_not_use():
    done = train(write_npz(poses=np.zeros((STEPS, 4, 4)), task=[0, 1], info=LeavesATrace()))
    assert done.returncode == 0
    assert "not used: poses, task, info." in done.stderr
    assert not Path("unpickled").exists()


def write_episode(name, steps, **changes):
    arrays = {"state": STATE[steps], "action": ACTION[steps], "episode_ends": None}
    return write_npz(f"demos/{name}.npz", **(arrays | changes))


def test_a_file_with_no_episode_ends_is_one_episode():
    write_episode("a", slice(2), task="push", done=[False, True], episode_index=0)
    last = write_episode("b", slice(2, None), task="pull", done=[0, 0, 1, 1], episode_index=[1] * 4)
    demos = read_demos("demos")
    assert demos.episode_ends.tolist() == [2, 6]
    assert demos.action.tolist() == ACTION.tolist()
    assert demos.prompts_at(np.array([1, 2])) == ["push", "pull"]
    assert "one episode of 4 steps" in train(last).stderr


@pytest.mark.parametrize(
    "marks",
    [{"dones": [0, 0, 1] * 2}, {"episode_index": [0, 0, 0, 1, 1, 1]}, {"episode_lengths": [3, 3]}],
)
def test_episodes_that_are_marked_in_another_way_are_not_run_together(marks):
    with pytest.raises(vlatune.InputError, match=r"lacks the array 'episode_ends'.*marks several"):
        read_demos(write_npz(episode_ends=None, **marks))


def test_the_bad_file_in_a_folder_is_named():
    write_episode("a", slice(3))
    file = Path(write_episode("b", slice(3), state=STATE[:3, :2]))
    with pytest.raises(
        vlatune.InputError, match=r"a\.npz has state size 4.*b\.npz has state size 2"
    ):
        read_demos("demos")
    file.write_bytes(file.read_bytes()[:-50])
    with pytest.raises(vlatune.InputError, match=r"demos: b\.npz: this is not a complete \.npz"):
        read_demos("demos")
