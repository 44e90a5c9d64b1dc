"""Files of a user's own: what they import, and the usual mistakes in a first environment."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import own, run_grid, stored_episodes
from own_policies import Gaussian

import vlatune
from vlatune.commands import check
from vlatune.commands.video import VideoOptions, make_videos
from vlatune.envs.registry import find_env
from vlatune.sweep.options import RunOptions
from vlatune.train.options import TrainOptions
from vlatune.train.run import train

ENV = """
import numpy as np, vlatune

class Env(vlatune.Environment):
    spec = vlatune.EnvSpec(1, 1, max_steps=4)

    def reset(self, episode, cameras):
        self.state = np.zeros(1)
        return vlatune.Step(self.state)

    def step(self, action, cameras):
        self.state += 1
        return vlatune.Step(self.state, success=False)
"""
QUICK = {"model": own("Gaussian"), "env": "env.py:Env", "s": 1, "N": 1, "episodes": 1}


@pytest.fixture(autouse=True)
def forget_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__")) or name in ("parts", "parts.inner"):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.unit
@pytest.mark.parametrize(
    "line",
    [
        "from limits import REACH",
        "def later():\n    import limits",
        "from parts.inner.first import REACH",
        "from parts.inner import first",
    ],
)
def test_the_hash_follows_imports_to_a_constant(line):
    write(
        {
            "env.py": f"{line}\n{ENV}",
            "limits.py": "REACH = 5",
            "parts/inner/first.py": "from ..second import REACH",
            "parts/second.py": "from limits import REACH",
            "unused.py": "",
        }
    )
    before = find_env("env.py:Env").protocol()
    write({"unused.py": "REACH = 1"})
    assert find_env("env.py:Env").protocol() == before
    write({"limits.py": "REACH = 0.1"})
    assert find_env("env.py:Env").protocol() != before


@pytest.mark.unit
def test_two_neighbours_of_one_name_are_never_mixed_up():
    for folder in "ab":
        write({f"{folder}/env.py": f"import limits\n{ENV}", f"{folder}/limits.py": ""})
    find_env("a/env.py:Env")
    with pytest.raises(vlatune.InputError, match=r"a/limits\.py and not .*b/limits\.py"):
        find_env("b/env.py:Env")


@pytest.mark.unit
def test_a_script_that_sweeps_itself_is_told_of_the_guard():
    write({"env.py": ENV + "vlatune.grid(env='env.py:Env')"})
    with pytest.raises(vlatune.InputError, match=r"^env\.py: importing it .*__main__"):
        run_grid(**QUICK)


def test_a_state_that_is_written_over_leaves_the_history_and_numpy_tallies_are_stored():
    class Remembering(Gaussian):
        spec = vlatune.PolicySpec(4, 1, s=1, N=1, history=1)

        def encode(self, obs):
            return super().encode(obs).new_tensor(obs.state - obs.past[0].state)[:, None]

        def decode(self, change, x):
            return 0 * x + change

    write({"env.py": ENV + "    def tallies(self): return {'bumps': np.float32(2)}"})
    result = run_grid(**QUICK | {"model": Remembering()})
    assert np.frombuffer(stored_episodes(result.run)[0][7], "<f4").tolist() == [0, 1, 1, 1]
    assert result.cells[0].counts["bumps"] == 2


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("max_steps=4", "max_steps=0", "max_steps must be a whole number from 1"),
        ("max_steps=4", "4, tasks=('left')", "tasks must be a tuple of names"),
        ("max_steps=4", "4, tasks=[0, 1]", "tasks must be a tuple of names"),
        ("max_steps=4", "4, packages=('cv2',)", "'cv2', which pip knows by no such name"),
        ("EnvSpec(1,", "EnvSpec(7,", r"state of shape \[1\], and its spec's state_dim is 7"),
        ("vlatune.Step(self.state)", "self.state", "reset must return a vlatune.Step"),
        ("vlatune.Step(self.state, success=False)", "0, 0, 0, 0, {}", "step must return a"),
    ],
)
def test_check_names_a_mistake_in_an_environment(right, wrong, message):
    write({"env.py": ENV.replace(right, wrong)})
    with pytest.raises(vlatune.InputError, match=message):
        list(check.check(RunOptions(model=own("Gaussian"), env="env.py:Env")))


def test_a_replay_that_fails_is_never_labelled_solved():
    seeing = ENV.replace("max_steps=4", "4, cameras=('top',)").replace(
        "Step(self.state", "Step(state=self.state, images={'top': np.zeros((16, 16, 3), 'u1')}"
    )
    write({"env.py": seeing.replace("success=False", "success=not cameras")})
    run = run_grid(**QUICK).run
    with pytest.raises(vlatune.InputError, match="does not repeat itself"):
        make_videos(VideoOptions(run=str(run), outcome="solved"), lambda *_: None)


def test_a_cards_environment_lies_beside_it_and_its_facts_are_in_the_protocol():
    state = np.zeros((20, 1))
    np.savez("demos.npz", state=state, action=state, episode_ends=[20])
    write({"cards/env.py": ENV})
    train(TrainOptions(data="demos.npz", out="policy", env="cards/env.py:Env", steps=1), print)
    assert vlatune.load("policy").spec.env == f"{Path.cwd()}/cards/env.py:Env"
    runs = set()
    for kind in ("delta", "position"):
        card = f"checkpoint = '../policy'\nenv = 'env.py:Env'\naction_kind = '{kind}'"
        write({"cards/card.toml": card})
        runs.add(run_grid(model="cards/card.toml", s=1, N=1, episodes=1).run)
    assert len(runs) == 2
