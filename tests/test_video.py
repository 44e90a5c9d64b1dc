"""Videos by replay."""

import json
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from helpers import LINE, own, run_cli, run_grid, run_json, stored_episodes

import vlatune
from vlatune.commands.video import VideoOptions, make_videos


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_grid(s=[8, 24], N=2, episodes=6, out=tmp_path_factory.mktemp("run")).run


def film(run, **options):
    return make_videos(VideoOptions.parse({"run": run, **options}), lambda *_: None)


def test_a_video_shows_each_step_of_the_stored_episode(run):
    (path,) = run_json("video", run, "--s", 8, "--episodes", 4)["videos"]
    with av.open(path) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    (row,) = [r for r in stored_episodes(run) if (json.loads(r[0])["s"], r[2]) == (8, 4)]
    env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels")
    expected = [env.reset(seed=4)[0]]
    expected += [env.step(action)[0] for action in np.frombuffer(row[7], "<f4").reshape(-1, 2)]
    frames, expected = np.int16(frames), np.int16(expected)

    def gap(ours, theirs):
        return np.square(ours - theirs, dtype=float).mean()

    others = [
        (frames[..., ::-1], expected),
        (frames[1:], expected[:-1]),
        (frames[:-1], expected[1:]),
    ]
    assert gap(frames, expected) < min(gap(*pair) for pair in others)
    assert np.abs(frames - expected).mean(axis=(1, 2, 3)).max() < 3


def test_failures_are_filmed_by_default(run):
    failed = sorted((row[2], json.loads(row[0])["s"]) for row in stored_episodes(run) if not row[3])
    names = {f"s={s}_N=2_pusht_{index}_failed.mp4" for index, s in failed}
    assert len(names) > 2
    assert {path.name for path in film(run, limit=100)} == names
    assert len(film(run, limit=2)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"s": 3}, "No episode"),
        ({"camera": "wrist"}, "Unknown camera"),
        ({"run": "."}, "not a run"),
    ],
)
def test_bad_input(run, options, message):
    with pytest.raises(vlatune.InputError, match=message):
        film(**{"run": run, **options})


def test_a_replay_that_differs_makes_no_video():
    fickle = LINE.replace(":Line", ":Fickle")
    run_grid(model=own("Swinging"), env=fickle, s=4, N=2, episodes=1, out="run")
    done = run_cli("video", "run", "--outcome", "any")
    assert (done.returncode, "does not repeat itself" in done.stderr) == (2, True)
    assert not list(Path("run/videos").iterdir())
