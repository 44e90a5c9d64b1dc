"""Inputs that must never pass in silence: a missing instruction, a wrong camera, a change."""

import asyncio
import contextlib
import dataclasses
import json
import sqlite3
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import LINE, own, run_cli, run_grid, stored_episodes, unpack_fixtures
from openpi_client import msgpack_numpy
from own_policies import Gaussian, LiberoEcho
from websockets.sync.server import serve

import vlatune
from vlatune.serve.deployment import deploy, warm_up
from vlatune.serve.options import ServeOptions
from vlatune.serve.service import Service
from vlatune.serve.websocket import WebsocketEndpoint
from vlatune.sweep.options import GridOptions
from vlatune.sweep.setup import load_setup
from vlatune.wire import groot
from vlatune.wire.fields import RequestParser
from vlatune.workers import executor

QUICK = {"s": 2, "N": 1, "episodes": 1, "workers": 1, "out": "run"}
ENV = """
import os, pathlib, numpy as np, vlatune

class Env(vlatune.Environment):
    spec = vlatune.EnvSpec(1, 1, max_steps=4, lanes=2)

    def __init__(self):
        self.log = pathlib.Path("log.txt")
        self.goals = np.loadtxt("goals.txt")
        self.write("made")

    def write(self, word):
        self.log.write_text(self.log.read_text() + word + " ")

    def reset(self, episode, cameras):
        self.goal = self.goals[episode.index]
        return vlatune.Step(np.array([float(os.environ.get("START", 0))]))

    def step(self, action, cameras):
        if "BREAK" in os.environ:
            raise vlatune.InputError("broken")
        gain = float(os.environ.get("GAIN", 1))
        if "FICKLE" in os.environ:  # neighboring process ids must differ by more than rounding
            gain = 1.01 ** (os.getpid() % 4096)
        return vlatune.Step(np.zeros(1), gain * self.goal)

    def close(self):
        self.write("closed")
"""
KITCHEN = """
import gymnasium, numpy as np, vlatune

class Scene(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-9, 9, (1,))
    observation_space = gymnasium.spaces.Dict()
    task_description = "open the drawer"

    def seen(self):
        shades = {"front": 1, "wrist": 2}
        pixels = {name: np.full((4, 4, 3), shade, "u1") for name, shade in shades.items()}
        return {"agent_pos": np.zeros(1), "pixels": pixels}

    def reset(self, seed=None, options=None):
        return self.seen(), {}

    def step(self, action):
        return self.seen(), 0.0, False, False, {"is_success": False}

    def render(self):
        return np.full((4, 4, 3), 9, "u1")

class Env(vlatune.GymEnvironment):
    spec = vlatune.EnvSpec(1, 1, max_steps=2, cameras=("front", "wrist", "side"))

    def make(self, task):
        return gymnasium.wrappers.TimeLimit(Scene(), 9)
"""
EPISODE = vlatune.Episode("default", 0, 0)


class Listening(Gaussian):
    """Its action is the length of its instruction."""

    def encode(self, obs):
        lengths = [[[len(text)]] for text in obs.prompt]
        return super().encode(obs).new_tensor(lengths)

    def decode(self, lengths, x):
        return 0 * x + lengths


@pytest.fixture
def own_env():
    Path("env.py").write_text(ENV)
    Path("goals.txt").write_text("1 " * 9)
    Path("log.txt").touch()
    return QUICK | {"model": Gaussian(), "env": "env.py:Env"}


@pytest.fixture
def kitchen():
    Path("kitchen.py").write_text(KITCHEN)
    return "kitchen.py:Env"


@pytest.fixture(scope="module")
def vlas(tmp_path_factory):
    return unpack_fixtures(tmp_path_factory.mktemp("vlas"), "stored/0.1.0/vla.tar.xz")


@pytest.fixture(scope="module")
def vla(vlas):
    return vlatune.load(vlas / "lerobot-0.6.1-pi05", "cpu")


@contextlib.contextmanager
def service_for(**given):
    """All of a server but its sockets. `ask` takes and gives what openpi's client would."""
    options = ServeOptions.parse(given)
    service = Service(deploy(options), options, None, None)
    front = WebsocketEndpoint(service)

    def answer(data):
        return asyncio.run(front._reply(data))

    def ask(message):
        return msgpack_numpy.unpackb(answer(msgpack_numpy.packb(message)))["actions"]

    try:
        yield SimpleNamespace(ask=ask, answer=answer, metadata=service.metadata)
    finally:
        service.engine.close()


@contextlib.contextmanager
def listening(current):
    """One loopback address for whichever service `current` holds at each connection."""

    def converse(link):
        current.logins.append(link.request.headers.get("Authorization"))
        link.send(msgpack_numpy.packb(current.service.metadata))
        for data in link:
            link.send(current.service.answer(data))

    current.logins = []
    with serve(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.socket.getsockname()[1]}"


def libero(**more):
    frame = np.zeros((8, 8, 3), np.uint8)
    images = {"observation/image": frame, "observation/wrist_image": frame}
    return {"observation/state": np.zeros(8), **images, **more}


def edit_store(statement, *values):
    with contextlib.closing(sqlite3.connect("run/run.sqlite")) as database, database:
        return database.execute(statement, values).fetchall()


def as_stored_by_0_1_0():
    edit_store("DELETE FROM facts WHERE name IN ('server', ?)", "environment's inputs")


@pytest.mark.unit
@pytest.mark.parametrize(("flags", "count"), [({}, 3), ({"no_cut": True}, 4)])
def test_under_a_profile_a_stock_client_gets_s_actions(flags, count):
    Path("tuned.toml").write_text(f"s = 3\nmodel = '{own('LiberoEcho')}'")
    with service_for(profile="tuned.toml", **flags) as service:
        assert len(service.ask(libero())) == service.metadata["action_horizon"] == count


@pytest.mark.unit
def test_a_server_finds_the_instruction_under_its_usual_names():
    with service_for(model=own("LiberoEcho")) as service:
        for fields in ({"task": "wipe"}, {"prompt": "", "task_description": ["wipe"], "task": 3}):
            assert service.ask(libero(**fields))[2, 0] == len("wipe")
    spec = dataclasses.replace(LiberoEcho.spec, cameras=(), action_dim=1)
    message = {"state.state": np.zeros((1, 1, 8)), "annotation.a": [""], "task": ["wipe"]}
    assert groot.read_observation(message, RequestParser(spec, {}, ""))[0].prompt == ["wipe"]


def test_a_vla_is_never_run_without_an_instruction(vlas, vla):
    model = vlas / "lerobot-0.6.1-pi05"
    with service_for(model=model, N=1) as service:
        assert service.ask(libero(task="wipe")).shape[1] == 7
        with pytest.raises(vlatune.InputError, match=r"needs an instruction.*--prompt"):
            service.ask(libero(prompt=" "))
    with pytest.raises(vlatune.InputError, match="needs an instruction"):
        warm_up(deploy(ServeOptions.parse({"model": model})), robot_wait_steps=0.5)
    Path("mute.py").write_text((vlas / "arm.py").read_text().replace('"lift the cube"', "None"))
    with pytest.raises(vlatune.InputError, match="gives none for the task 'default'"):
        run_grid(model=vla, env="mute.py:Arm", **QUICK)


@pytest.mark.unit
def test_a_prompt_may_be_a_numpy_array(vla):
    seen = vla.example().take(np.zeros(2, int))
    noise = np.ones((2, *vla.spec.noise_shape))
    from_array, from_list = (
        vla.sample(dataclasses.replace(seen, prompt=kind(["a", "b"])), 1, noise=noise)
        for kind in (np.array, list)
    )
    assert np.array_equal(from_array, from_list)


@pytest.mark.unit
def test_gymnasiums_nested_cameras_and_instruction_are_found(kitchen):
    env = vlatune.make_env(kitchen)
    step = env.reset(EPISODE, ["front", "wrist"])
    assert {name: frame.max() for name, frame in step.images.items()} == {"front": 1, "wrist": 2}
    assert step.prompt == "open the drawer"
    with pytest.raises(vlatune.InputError, match=r"'side'.* has pixels/front, pixels/wrist"):
        env.reset(EPISODE, ["side"])


@pytest.mark.unit
def test_two_cameras_never_share_one_rendered_picture():
    with pytest.raises(vlatune.InputError, match="would both get render"):
        vlatune.make_env(LINE.replace(":Line", ":Car")).reset(EPISODE, ["side", "top"])


@pytest.mark.parametrize("case", ["no instruction", "--prompt", "wrong camera"])
def test_an_older_gymnasium_run_resumes_only_if_it_was_right(kitchen, case):
    """$OLDER makes the adapter read as little as version 0.1.0 did."""
    older = """
    if "OLDER" in __import__("os").environ:
        instruction = lambda self, observation, info: None
        image = lambda self, observation, camera: self.env.render()
"""
    Path("kitchen.py").write_text(KITCHEN + older)
    policy = Listening()
    if case == "wrong camera":
        policy.spec = dataclasses.replace(policy.spec, cameras=("front",))
    options = QUICK | {"model": policy, "env": kitchen}
    if case != "no instruction":
        options["prompt"] = "wipe"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLDER", "1")
        run_grid(**options)
    as_stored_by_0_1_0()
    if case == "--prompt":
        run_grid(**options | {"episodes": 2})
        assert [np.frombuffer(row[7], "<f4")[0] for row in stored_episodes("run")] == [4, 4]
        return
    cause = "given no instruction" if case == "no instruction" else "in place of the camera 'front'"
    with pytest.raises(vlatune.InputError, match=cause):
        run_grid(**options | {"episodes": 2})


def test_a_flipped_gripper_is_not_pooled():
    class Gripping(Gaussian):
        spec = dataclasses.replace(Gaussian.spec, gripper=(0,))

        def decode(self, context, x):
            return self.sign * x.sign()

    Gripping.sign = 1
    run_grid(model=Gripping(), env=LINE, **QUICK)
    Gripping.sign = -1
    with pytest.raises(vlatune.InputError, match="gives other actions"):
        run_grid(model=Gripping(), env=LINE, **QUICK)


def test_a_changed_environment_is_not_pooled(own_env, monkeypatch):
    run_grid(**own_env)
    more = own_env | {"episodes": 2}
    for variable, cause in {"START": "begins in another state", "GAIN": "goes differently"}.items():
        with monkeypatch.context() as patch, pytest.raises(vlatune.InputError, match=cause):
            patch.setenv(variable, "2")
            run_grid(**more)
    Path("goals.txt").write_text("1 " * 8 + "2")  # which no stored episode has met
    with pytest.raises(vlatune.InputError, match=r"goals\.txt, which has changed"):
        run_grid(**more)
    Path("goals.txt").write_text("1 " * 9)
    assert len(stored_episodes(run_grid(**more).run)) == 2  # though its log has grown


def test_an_environment_that_never_repeats_itself_still_resumes(own_env, monkeypatch):
    monkeypatch.setenv("FICKLE", "1")
    run_grid(**own_env)
    assert len(stored_episodes(run_grid(**own_env | {"episodes": 2}).run)) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_every_environment_is_closed(own_env, monkeypatch, fails):
    if fails:
        monkeypatch.setenv("BREAK", "1")
    with pytest.raises(vlatune.InputError) if fails else contextlib.nullcontext():
        run_grid(**own_env)
    assert Path("log.txt").read_text().split() == ["made", "made", "closed", "closed"]


def test_a_restarted_server_is_not_pooled_and_its_password_is_never_kept(caplog):
    caplog.set_level("INFO", "vlatune")
    for name, (model, N) in {"a": ("Gaussian", 2), "b": ("Large", 2), "c": ("Gaussian", 3)}.items():
        Path(f"{name}.toml").write_text(f"s = 1\nN = {N}\nmodel = '{own(model)}'")
    with listening(current := SimpleNamespace()) as address:
        Path("grid.toml").write_text(f"model = 'ws://me:hunter2@{address}/?token=hunter2'")
        options = {"file": "grid.toml", "env": LINE, "s": 4, "episodes": 1, "workers": 1}
        with service_for(profile="a.toml") as current.service:
            run = run_grid(**options).run
        assert current.logins == ["Basic bWU6aHVudGVyMg=="]
        kept = [file.read_bytes() for file in run.iterdir()]
        assert not any(b"hunter2" in text for text in (bytes(run), caplog.text.encode(), *kept))
        for profile, cause in {"b.toml": "checkpoint was", "c.toml": "N was 2"}.items():
            with (
                service_for(profile=profile) as current.service,
                pytest.raises(vlatune.InputError, match=cause),
            ):
                run_grid(**options, out=run)


@pytest.mark.unit
@pytest.mark.parametrize("scheme", ["ws://me:hunter2", "ws://me:x/hunter2", "tcp://me:hunter2"])
def test_an_error_never_shows_a_password(scheme):
    with pytest.raises(vlatune.InputError) as caught:
        vlatune.load(f"{scheme}@127.0.0.1:1")
    assert "hunter2" not in str(caught.value)


@pytest.mark.unit
def test_a_fault_in_loading_is_not_blamed_on_the_checkpoint(vlas, monkeypatch):
    monkeypatch.setattr("vlatune.models.pi.family.PiNetwork", lambda *_: {}["oops"])
    with pytest.raises(KeyError, match="oops"):
        vlatune.load(vlas / "lerobot-0.6.1-pi05", "cpu")


@pytest.mark.unit
@pytest.mark.parametrize(
    ("content", "cause"), [({}, "lacks the key 'steps'"), ({"steps": None}, "not a list")]
)
def test_a_damaged_config_is_named_with_its_key(content, cause):
    Path("model").mkdir()
    Path("model/config.json").write_text('{"type": "pi0"}')
    Path("model/policy_preprocessor.json").write_text(json.dumps(content))
    with pytest.raises(vlatune.InputError, match=rf"policy_preprocessor\.json.*{cause}"):
        vlatune.load("model", "cpu")


@pytest.mark.unit
def test_debug_shows_the_traceback():
    plain, debugged = (run_cli("serve", "--port=x", *more) for more in ([], ["--debug"]))
    assert (plain.returncode, "Traceback" in plain.stderr) == (2, False)
    assert (debugged.returncode, "Traceback" in debugged.stderr) == (2, True)


@pytest.mark.unit
@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/pod/box",
            "pod/box/cpu.max": "max 100000",
            "pod/cpu.max": "350000 100000",
            "pod/box/memory.max": "16000000000",
            "pod/box/memory.current": "9000000000",
            "pod/box/memory.stat": "anon 1\ninactive_file 5000000000",
        },
        {
            "own": "4:memory:/docker/unseen\n3:cpu,cpuacct:/docker/unseen",
            "cpu/cpu.cfs_quota_us": "400000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "16000000000",
            "memory/memory.usage_in_bytes": "4000000000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_the_default_workers_keep_to_a_containers_limits(files, monkeypatch):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr("vlatune.machine.CGROUPS", Path())
    monkeypatch.setattr("vlatune.machine.MEMBERSHIP", Path("own"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=512e9))
    assert executor.max_local_workers(None, vlatune.EnvSpec(1, 1, 1, worker_gb=1)) == 4
    assert executor.max_local_workers(None, vlatune.EnvSpec(1, 1, 1, worker_gb=5)) == 2


@pytest.mark.unit
def test_a_built_in_name_is_never_taken_for_a_folder_beside_the_file():
    for folder in ("robotwin", "libero", "droid", "medoid", "none", "pusht", "mine"):
        Path("g", folder).mkdir(parents=True)
    for env in ("robotwin", "libero:goal", "mine:Env"):
        names = {"env": env, "robot": "droid", "select": "medoid", "phases": "none"}
        paths = {"checkout": "robotwin", "assets": "pusht"}
        lines = [f"{key} = '{name}'" for key, name in (names | paths).items()]
        Path("g/grid.toml").write_text("\n".join(lines))
        options = GridOptions.gather("g/grid.toml", {})
        assert (options.env, options.robot) == (env, "droid")
        assert (options.select, options.phases) == (("medoid",), ("none",))
        assert (options.checkout, options.assets) == ("g/robotwin", "g/pusht")


@pytest.mark.unit
def test_a_libero_checkpoint_is_asked_for_its_env(vla):
    with pytest.raises(vlatune.InputError, match=r"Give --env.*libero:spatial") as caught:
        load_setup(GridOptions(), vla)
    assert "pusht" not in str(caught.value)
