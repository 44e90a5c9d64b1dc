"""GR00T N1.7 against NVIDIA's own code: image sizes, letterboxes, past frames, grippers and keys.

The checkpoints are the tiny ones in fixtures/stored/0.1.0, with their settings edited.
fixtures/upstream/groot-n17.tar.xz has the actions that NVIDIA's `Gr00tPolicy` (23ace64, April 2026)
gave for them in fp32: in actions.npz on this file's `observation` and `NOISE`, and in
droid-case.npz on the inputs beside them. For the cases named "later", its padding to a square was
taken out, as later releases do when letter_box_transform is false.
"""

import asyncio
import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import msgpack
import msgpack_numpy
import numpy as np
import pytest
from helpers import TESTS, editing, run_cli, serving, stored_episodes, unpack_fixtures
from observations import observation as random_fields

import vlatune
from vlatune.actions import LIBERO_ACTIONS
from vlatune.commands.export import export
from vlatune.commands.spread_observations import observation_source
from vlatune.control.requests import InferenceRequest
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import require_fit
from vlatune.flow.solvers import SolverConfig
from vlatune.models import remote
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions
from vlatune.serve.service import Service
from vlatune.serve.zeromq import ZeroMqEndpoint
from vlatune.sweep.options import SpreadOptions
from vlatune.wire import groot, openpi
from vlatune.wire.connections import ZeroMq
from vlatune.wire.fields import RequestParser

LIBERO = "nvidia-libero"
DROID = "nvidia-droid"
DROID_CAMERAS = ("exterior_image_1_left", "wrist_image_left")
NOISE = np.random.RandomState(2).randn(1, 40, 132).astype(np.float32)
SQUARE = (256, 256)
WIDE = (480, 640)
NO_ALBUMENTATIONS = {"use_albumentations": False}
NULL_SIZES = {"image_crop_size": None, "image_target_size": None}
TO_LIBERO = (
    "convert_gripper = { model = { open = 1, closed = 0 }, robot = { open = -1, closed = 1 } }"
)
LIBERO_ENV = NamedEnv(
    "libero:long",
    vlatune.EnvSpec(8, 7, 9, ("image", "wrist_image"), action_meaning=LIBERO_ACTIONS, gripper=(6,)),
)


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groot")
    return unpack_fixtures(folder, "stored/0.1.0/vla.tar.xz", "upstream/groot-n17.tar.xz")


@pytest.fixture
def copy(unpacked):
    """Copy a checkpoint to ./model, change its processor's settings, and return a card for it."""

    def copy(name, card="", **settings):
        shutil.copytree(unpacked / name, "model")
        with editing("model/processor_config.json") as content:
            content["processor_kwargs"].update(settings)
        return write_card(card)

    return copy


@contextlib.contextmanager
def editing_modalities():
    with editing("model/processor_config.json") as content:
        (modalities,) = content["processor_kwargs"]["modality_configs"].values()
        yield modalities


def write_card(lines):
    Path("card.toml").write_text(f"checkpoint = 'model'\n{lines}")
    return "card.toml"


def frame(camera_index, lag, size):
    blocks = np.random.RandomState(100 * camera_index + lag).randint(
        0, 256, (size[0] // 8, size[1] // 8, 3)
    )
    return blocks.astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)


def observation(spec, size):
    state = np.random.RandomState(1).uniform(-0.5, 0.5, (1, spec.state_dim))

    def images(lag):
        return {name: frame(index, lag, size)[None] for index, name in enumerate(spec.cameras)}

    past = [vlatune.Observation(state, images(lag)) for lag in spec.lags]
    return vlatune.Observation(state, images(0), ["Open the top drawer!"], past)


def sample(policy, size):
    return policy.sample(observation(policy.spec, size), 4, noise=NOISE)


def assert_agrees(actions, expected):
    assert actions.shape == expected.shape
    assert np.abs(actions - expected).max() < 1e-4 * np.abs(expected).max()


def assert_agrees_on_libero(actions, nvidias):
    """NVIDIA's policy gives the gripper from 0 (closed) to 1, and its client converts it."""
    assert_agrees(actions[..., :6], nvidias[..., :6])
    assert np.array_equal(actions[..., 6] < 0, nvidias[..., 6] > 0.5)


# Images


@pytest.mark.parametrize(
    ("case", "size", "card", "settings"),
    [
        ("null sizes", SQUARE, "", NULL_SIZES | {"crop_fraction": 0.8, "shortest_image_edge": 224}),
        (
            "null edge and fraction",
            SQUARE,
            "",
            {"crop_fraction": None, "shortest_image_edge": None},
        ),
        ("april 640x480", WIDE, "letterbox = true", {}),
        ("april 640x480", WIDE, "", {"letter_box_transform": True}),
        ("later 640x480", WIDE, "letterbox = false", {}),
        ("no albumentations", SQUARE, "", NO_ALBUMENTATIONS),
        ("no albumentations later", WIDE, "letterbox = false", NO_ALBUMENTATIONS),
        (
            "no albumentations 640x480",
            WIDE,
            "letterbox = true",
            NO_ALBUMENTATIONS | {"image_target_size": [256, 288], "image_crop_size": [233, 251]},
        ),
    ],
)
def test_frames_are_prepared_as_nvidia_does(case, size, card, settings, copy, unpacked):
    policy = vlatune.load(copy(LIBERO, card, **settings), "cpu")
    assert_agrees_on_libero(sample(policy, size), np.load(unpacked / "actions.npz")[case])


def test_frames_that_are_not_square_need_the_card_if_the_files_cannot_tell(copy):
    copy(LIBERO)
    with editing("model/config.json") as config:
        config["letter_box_transform"] = False  # inherited from the base model, so no evidence
    policy = vlatune.load("model", "cpu")
    with pytest.raises(vlatune.InputError, match=r"480 by 640.*`letterbox`.*image_augmentations"):
        sample(policy, WIDE)
    assert np.isfinite(policy.sample(policy.example(size=WIDE), 1)).all()  # as a server warms up


@pytest.mark.parametrize("evidence", ["a key was removed", "a key was added"])
def test_files_from_a_later_release_need_no_card(evidence, copy, unpacked):
    copy(LIBERO)
    if evidence == "a key was removed":
        with editing("model/processor_config.json") as content:
            del content["processor_kwargs"]["use_mean_std"]
    else:
        with editing("model/config.json") as config:
            config |= {"strict_vl_padding_mask": True, "strict_action_padding_mask": False}
    expected = np.load(unpacked / "actions.npz")["later 640x480"]
    assert_agrees_on_libero(sample(vlatune.load("model", "cpu"), WIDE), expected)


@pytest.mark.parametrize(
    ("name", "card", "settings", "frame_size", "cause"),
    [
        (LIBERO, "", NULL_SIZES, SQUARE, "keeps 0.95 of each side.*not 256 and 0.898"),
        (LIBERO, "", NO_ALBUMENTATIONS, SQUARE, "crops them to image_crop_size"),
        (LIBERO, "", {}, WIDE, "needs `letterbox` in a card"),
        (LIBERO, "letterbox = true", {}, WIDE, "by the card's `letterbox`"),
        (DROID, "", {}, SQUARE, "frames from 15 steps before"),
    ],
)
def test_a_profile_from_before_a_correction_is_refused(
    name, card, settings, frame_size, cause, copy
):
    model = copy(name, card, **settings)
    Path("p.toml").write_text(
        f"s = 8\nN = 2\nmodel = '{model}'\ndevice = 'cpu'\ncheckpoint = '{'0' * 64}'\n"
        f"[fingerprint]\nframe_size = {list(frame_size)}"
    )
    with pytest.raises(vlatune.InputError, match=f"earlier vlatune.*{cause}"):
        deploy(ServeOptions.parse({"profile": "p.toml"}))


def test_without_albumentations_a_lerobot_fine_tune_is_resized_as_lerobot_does(copy_of, stock):
    fine_tune = copy_of("groot lerobot")
    with editing(fine_tune.path / "policy_preprocessor.json") as content:
        for step in content["steps"]:
            if step["registry_name"] == "groot_n1_7_vlm_encode_v1":
                step["config"] |= {"use_albumentations": False, "letter_box_transform": True}
            if step["registry_name"] == "groot_n1_7_pack_inputs_v1":
                step["config"]["video_horizon"] = 2  # as when the base model has a past frame
    policy = vlatune.load(fine_tune.path, "cpu")
    reference = stock.Stock(fine_tune.path)
    # lerobot trains on the present frame alone, and repeats it.
    assert reference.policy.config.observation_delta_indices is None
    assert policy.spec.history == 0
    fields = random_fields(policy.spec.cameras, 8, (97, 61), rows=1)
    actions = policy.sample(vlatune.Observation(**fields), 4, noise=NOISE)
    assert_agrees(actions, reference.sample(fields, 4, NOISE))


# Past frames


@pytest.fixture(scope="module")
def droid(unpacked):
    return vlatune.load(unpacked / DROID, "cpu")


def test_droids_past_frame_is_used_and_changes_its_hash(droid, copy, unpacked):
    assert (droid.spec.history, droid.spec.lags) == (1, (15,))
    assert_agrees(sample(droid, SQUARE), np.load(unpacked / "actions.npz")["droid"])

    card = copy(DROID)
    for file in (unpacked / LIBERO).glob("model*"):  # this case was made with LIBERO's weights
        shutil.copy(file, "model")
    case = np.load(unpacked / "droid-case.npz")
    past = vlatune.Observation(
        case["state"], {name: case[f"past {name}"] for name in DROID_CAMERAS}
    )
    images = {name: case[f"camera {name}"] for name in DROID_CAMERAS}
    obs = vlatune.Observation(case["state"], images, case["prompt"], [past])
    assert_agrees(vlatune.load(card, "cpu").sample(obs, 4, noise=case["noise"]), case["actions"])
    shown = droid.model_input(obs).images
    assert list(shown) == [f"{name} 15 steps before" for name in DROID_CAMERAS] + [*DROID_CAMERAS]

    old_hashes = json.loads((TESTS / "fixtures/stored/0.1.0/vla-hashes.json").read_text())
    assert droid.checkpoint_hash() != old_hashes[DROID]


def test_with_no_past_the_present_stands_in(droid):
    first = dataclasses.replace(observation(droid.spec, SQUARE), past=())
    repeated = dataclasses.replace(first, past=[first])
    assert np.array_equal(*(droid.sample(obs, 1, noise=NOISE) for obs in (first, repeated)))


def test_several_past_frames_keep_their_order(copy, unpacked):
    card = copy(DROID, "letterbox = true")
    with editing_modalities() as modalities:
        modalities["video"]["delta_indices"] = [-20, -3, 0]
    expected = np.load(unpacked / "actions.npz")["two past frames"]
    assert_agrees(sample(vlatune.load(card, "cpu"), (184, 320)), expected)


@pytest.mark.parametrize(
    ("modality", "steps"), [("video", [0, -15]), ("video", [-15, -1]), ("state", [-1, 0])]
)
def test_steps_that_cannot_be_supplied_are_refused(modality, steps, copy):
    card = copy(DROID)
    with editing_modalities() as modalities:
        modalities[modality]["delta_indices"] = steps
    with pytest.raises(vlatune.InputError, match=f"gives the {modality} the delta_indices"):
        vlatune.load(card, "cpu")


ENV = """
import numpy as np
import vlatune

class Env(vlatune.Environment):
    spec = vlatune.EnvSpec(17, 17, 30, ("exterior_image_1_left", "wrist_image_left"), rate_hz=15)

    def reset(self, episode, cameras):
        self.generator = np.random.default_rng(0)
        return self.step(None, cameras)._replace(prompt="lift")

    def step(self, action, cameras):
        frame = self.generator.integers(256, size=(16, 16, 3), dtype="u1")
        return vlatune.Step(np.linspace(-1, 1, 17) ** 3, images=dict.fromkeys(cameras, frame))
"""


def test_a_client_acts_as_the_sweep_did_and_its_recording_keeps_the_past(copy):
    card = copy(DROID, shortest_image_edge=32)
    Path("env.py").write_text(ENV)
    options = {"s": 12, "N": 1, "episodes": 1, "workers": 1, "report": False}
    run = vlatune.grid(model=card, env="env.py:Env", device="cpu", **options).run
    swept = np.frombuffer(stored_episodes(run)[0][7], "<f4").reshape(30, 17)

    generator = np.random.default_rng(0)
    frames = [generator.integers(256, size=(16, 16, 3), dtype="u1")[None] for _ in range(30)]
    state = np.linspace(-1, 1, 17)[None] ** 3
    arguments = ("--model", card, "--device=cpu", "--s=12", "--N=1", "--rate=0.1", "--record=seen")
    with serving(*arguments) as server:
        with vlatune.Client(server.openpi, timeout_s=60) as client:
            client.reset(0, seed=0)
            actions = [
                client.step(vlatune.Observation(state, dict.fromkeys(DROID_CAMERAS, now), ["lift"]))
                for now in frames
            ]
        with contextlib.closing(ZeroMq(server.groot)) as link:
            config = link.ask("get_modality_config", None, 60)
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert_agrees(np.array(actions), swept)
    assert config["video"]["as_json"]["delta_indices"] == [-15, 0]

    source = observation_source(SpreadOptions.parse({"model": card, "data": "seen"}), None)
    _, (batch,) = source.collect(8)
    camera = DROID_CAMERAS[0]
    assert np.array_equal(batch.obs.images[camera], np.concatenate(frames)[[0, 12, 24]])
    assert np.array_equal(batch.obs.past[0].images[camera], np.concatenate(frames)[[0, 0, 9]])


def test_spread_reads_the_past_frame_from_demonstrations_and_never_guesses_it(droid):
    shades = np.arange(40, dtype=np.uint8)[:, None, None, None].repeat(3, axis=3)
    arrays = {"state": np.zeros((40, 17)), **dict.fromkeys(DROID_CAMERAS, shades)}
    np.savez("demos.npz", action=np.zeros((40, 17)), episode_ends=[20, 40], **arrays)
    options = {"data": "demos.npz", "observations": 40, "prompt": "lift"}
    _, (batch,) = observation_source(SpreadOptions.parse(options), droid).collect(40)
    past_shades = batch.obs.past[0].images[DROID_CAMERAS[0]][:, 0, 0, 0]
    assert past_shades.tolist() == [0] * 16 + [1, 2, 3, 4] + [20] * 16 + [21, 22, 23, 24]

    np.savez("requests.npz", **arrays)
    with pytest.raises(vlatune.InputError, match=r"15 steps before, which requests\.npz lacks"):
        observation_source(SpreadOptions.parse({"data": "requests.npz"}), droid)


def nvidias_observation(spec, lags, is_flat=False):
    """Lay out `observation` as NVIDIA's client does, with a time axis for the frames at `lags`."""
    state = observation(spec, SQUARE).state[:, None]
    parts = np.split(state, np.cumsum(list(spec.groups.state.values()))[:-1], axis=2)
    message = {
        "video": {
            name: np.stack([frame(index, lag, SQUARE) for lag in lags])[None]
            for index, name in enumerate(spec.cameras)
        },
        "state": dict(zip(spec.groups.state, parts, strict=True)),
        "language": {"annotation.language": [["Open the top drawer!"]]},
    }
    if is_flat:
        return {f"{kind}.{key}": message[kind][key] for kind in message for key in message[kind]}
    return message


def test_nvidias_client_is_served_its_past_frame_under_a_profile(unpacked):
    Path("p.toml").write_text(f"s = 8\nN = 4\nmodel = '{unpacked / DROID}'\ndevice = 'cpu'")
    options = ServeOptions.parse({"profile": "p.toml"})
    service = Service(deploy(options), options, None, None)
    service._noise_generator = SimpleNamespace(standard_normal=lambda *_: NOISE[None])
    spec = service.parser.policy

    async def ask(endpoint, **data):
        request = msgpack.packb({"endpoint": endpoint, "data": data}, default=msgpack_numpy.encode)
        reply = await ZeroMqEndpoint(service, None, 0)._reply(request)
        return msgpack.unpackb(reply, object_hook=msgpack_numpy.decode)

    async def converse():
        config = await ask("get_modality_config")
        assert config["state"]["as_json"]["delta_indices"] == [0]
        lags = [-step for step in config["video"]["as_json"]["delta_indices"]]
        for is_flat in (False, True):
            groups, _ = await ask(
                "get_action", observation=nvidias_observation(spec, lags, is_flat)
            )
            actions = np.concatenate(list(groups.values()), axis=2)
            assert_agrees(actions, np.load(unpacked / "actions.npz")["droid"][:, :8])
        for wrong_lags in ([0], [30, 15, 0]):
            with pytest.raises(vlatune.InputError, match=r"\[B, 2, \.\.\.\].*steps \[-15, 0\]"):
                await ask("get_action", observation=nvidias_observation(spec, wrong_lags))
        with pytest.raises(vlatune.InputError, match="a memory of the episode"):  # as openpi's is
            await service.sample_for_stock(dataclasses.replace(observation(spec, SQUARE), past=()))

    with contextlib.closing(service.engine):
        asyncio.run(converse())


def test_nvidias_server_is_sent_the_past_that_it_asks_for():
    config = {
        "video": {"delta_indices": [-15, 0], "modality_keys": ["top"]},
        "state": {"delta_indices": [-2, 0], "modality_keys": ["arm"]},
        "action": {"delta_indices": [0, 1], "modality_keys": ["arm"]},
        "language": {"delta_indices": [0], "modality_keys": ["task"]},
    }
    received = []

    def ask(endpoint, data, *_):
        if endpoint == "get_modality_config":
            return {modality: {"as_json": fields} for modality, fields in config.items()}
        received.append(data["observation"])
        return {"arm": np.zeros((1, 2, 1))}, {}

    connection = SimpleNamespace(ask=ask, address="tcp://127.0.0.1:1")
    policy = remote._groot_server(connection, remote.ObservationShape((), 1))
    assert policy.spec.lags == (15, 2)
    policy.sample(numbered_observation(0, past=[numbered_observation(15), numbered_observation(2)]))
    assert received[-1]["video"]["top"][0, :, 0, 0, 0].tolist() == [15, 0]
    assert received[-1]["state"]["arm"][0, :, 0].tolist() == [2, 0]


def numbered_observation(number, past=()):
    images = {"top": np.full((1, 2, 2, 3), number, np.uint8)}
    return vlatune.Observation([[number]], images, ["lift"], past)


LAGGED_SPEC = vlatune.PolicySpec(2, 1, 1, 1, ("top",), history=2, history_lags=(15, 2))


def test_any_other_policy_with_lags_is_also_sent_its_past_states():
    config = groot.modality_config(LAGGED_SPEC, 2)
    assert config["state"]["as_json"]["delta_indices"] == [-15, -2, 0]
    numbers = np.array([[15, 2, 0]], np.uint8)
    message = {
        "state.state": numbers[..., None],
        "video.top": np.broadcast_to(numbers[..., None, None, None], (1, 3, 2, 2, 3)),
    }
    obs, _ = groot.read_observation(message, RequestParser(LAGGED_SPEC, {}, ""))
    shown = [(step.state.item(), step.images["top"].max()) for step in (*obs.past, obs)]
    assert shown == [(15, 15), (2, 2), (0, 0)]


def test_an_older_vlatune_client_that_would_send_other_steps_is_refused():
    obs = numbered_observation(0, past=[numbered_observation(2), numbered_observation(1)])
    request = InferenceRequest(SolverConfig(1, "euler"), obs, np.zeros((1, 1, 2, 1)))
    fields = openpi.write_request(request)[openpi.EXTENSION_KEY]
    del fields["knows_history_lags"]
    with pytest.raises(vlatune.InputError, match="Upgrade vlatune on the client"):
        openpi.read_request(fields, RequestParser(LAGGED_SPEC, {}, ""))


# The gripper


def retag_as_new_embodiment():
    with editing("model/processor_config.json") as content:
        robots = content["processor_kwargs"]["modality_configs"]
        robots["new_embodiment"] = robots.pop("libero_sim")
    with editing("model/statistics.json") as robots:
        robots["new_embodiment"] = robots.pop("libero_sim")
    with editing("model/embodiment_id.json") as ids:
        ids["new_embodiment"] = ids["libero_sim"]  # so that it runs on the same weights


def test_a_new_embodiment_with_a_gripper_from_0_to_1_is_refused_until_a_card_converts(
    copy, unpacked
):
    card = copy(LIBERO, "letterbox = true")
    retag_as_new_embodiment()
    Path("env.py").write_text(
        "import vlatune\nclass Env(vlatune.Environment):\n    reset = step = None\n"
        f"    spec = vlatune.{LIBERO_ENV.spec!r}"
    )
    done = run_cli("check", "--model", card, "--env", "env.py:Env", "--device=cpu")
    assert done.returncode == 2
    message = " ".join(done.stderr.split())
    assert "action 6 has low 0 and high 1" in message
    assert TO_LIBERO in message

    policy = vlatune.load(write_card(f"letterbox = true\n{TO_LIBERO}"), "cpu")
    require_fit(policy.spec, LIBERO_ENV, {})
    nvidias = np.load(unpacked / "actions.npz")["april 640x480"]
    actions = sample(policy, WIDE)
    assert_agrees_on_libero(actions, nvidias)
    assert policy.checkpoint_hash() != vlatune.load("model", "cpu").checkpoint_hash()
    # NVIDIA's LIBERO client converts the gripper itself, so it gets the model's own values.
    sent = groot.write_actions(actions, policy.spec.groups, is_flat=False)
    assert_agrees(sent["gripper"], nvidias[..., 6:])


def test_libero_sim_on_data_from_minus_1_to_1_is_refused_until_a_card_says_so(copy):
    card = copy(LIBERO)
    require_fit(vlatune.load(card, "cpu").spec, LIBERO_ENV, {})
    with editing("model/statistics.json") as robots:
        robots["libero_sim"]["action"]["gripper"] |= {"q01": [-1], "q99": [1]}
    with pytest.raises(vlatune.InputError, match="convert them in a card"):
        require_fit(vlatune.load(card, "cpu").spec, LIBERO_ENV, {})
    unchanged = TO_LIBERO.replace("open = 1, closed = 0", "open = -1, closed = 1")
    require_fit(vlatune.load(write_card(unchanged), "cpu").spec, LIBERO_ENV, {})


@pytest.mark.parametrize("kind", ["pi0", "act"])  # ACT runs on lerobot's own classes
def test_a_policy_normalized_by_mean_and_std_is_checked_and_converted_too(kind, copy_of):
    import torch
    from lerobot_policies import save

    model = copy_of("pi0")
    if kind == "act":
        shutil.rmtree(model.path)
        model.path.mkdir()
        model.path = save(model.path, "act")
    is_open = torch.tensor([1.0] * 3 + [0.0] * 7)

    def with_binary_gripper(tensors):
        tensors["action.mean"][6] = is_open.mean()
        tensors["action.std"][6] = is_open.std(correction=0)
        return tensors

    (file,) = model.path.glob("policy_postprocessor*.safetensors")
    model.edit_tensors(with_binary_gripper, file.name)
    raw = vlatune.load(model.path, "cpu")
    with pytest.raises(vlatune.InputError, match=r"action 6 has mean 0\.3 and std 0\.458"):
        require_fit(raw.spec, LIBERO_ENV, {})
    Path("card.toml").write_text(f"checkpoint = '{model.path}'\ngripper = [6]\n{TO_LIBERO}")
    converted = vlatune.load("card.toml", "cpu")
    require_fit(converted.spec, LIBERO_ENV, {})
    assert converted.checkpoint_hash() != raw.checkpoint_hash()
    noise = np.ones((1, *raw.spec.noise_shape), np.float32)
    expected = raw.sample(raw.example(), 1, noise=noise)
    expected[..., 6] = 1 - 2 * expected[..., 6]
    assert_agrees(converted.sample(raw.example(), 1, noise=noise), expected)


@pytest.mark.parametrize(
    ("values", "data", "fits"),
    [
        ("-1 open, +1 closed", [-1] + [1] * 9, True),
        ("-1 open, +1 closed", [-1, -1], True),
        ("-1 open, +1 closed", [1, 1], True),
        ("-1 open, +1 closed", np.linspace(-1, 1, 9), True),
        ("-1 open, +1 closed", [0] + [1] * 9, False),
        ("-1 open, +1 closed", [0] * 9 + [1], False),
        ("-1 open, +1 closed", [0, 100], False),
        ("0 open, 1 closed", [0] + [0.7] * 9, True),
        ("0 open, 1 closed", [0, 0.3], True),
        ("0 open, 1 closed", [-1, 1], False),
        ("in meters", [0, 100], True),
    ],
)
def test_which_statistics_fit_an_environments_gripper(values, data, fits):
    env = NamedEnv("arm", vlatune.EnvSpec(1, 2, 9, action_meaning=f"x, then gripper ({values})"))
    for statistics in (
        {"low": (None, np.min(data)), "high": (None, np.max(data))},
        {"mean": (None, np.mean(data)), "std": (None, np.std(data))},
    ):
        spec = vlatune.PolicySpec(1, 2, 1, 1, action_statistics=statistics)
        refusal = pytest.raises(vlatune.InputError, match="Its training data used other values")
        with contextlib.nullcontext() if fits else refusal:
            require_fit(spec, env, {})


def test_relative_actions_have_no_statistics_to_check(droid):
    is_known = [value is not None for value in droid.spec.action_statistics["low"]]
    assert is_known == [False] * 9 + [True] + [False] * 7


def test_an_export_keeps_the_past_frame_the_crop_and_the_gripper(copy):
    sizes = {"image_target_size": [64, 64], "image_crop_size": [51, 51]}
    card = copy(DROID, TO_LIBERO, **NO_ALBUMENTATIONS, **sizes)
    export(card, Path("onnx"))
    policy = vlatune.load(card, "cpu")
    exported = vlatune.load("./onnx", "cpu")
    assert exported.spec == policy.spec
    assert_agrees(sample(exported, SQUARE), sample(policy, SQUARE))
    with pytest.raises(vlatune.InputError, match="`letterbox`"):
        sample(exported, WIDE)


# Unknown keys

DROID_ACTION = ("processor_kwargs", "modality_configs", "oxe_droid_relative_eef_relative_joint")


@pytest.mark.parametrize(
    ("file", "path", "key", "value"),
    [
        ("config.json", (), "use_tactile", True),
        ("config.json", (), "strict_action_padding_mask", True),
        ("config.json", ("diffusion_model_cfg",), "qk_norm", "rms"),
        ("config.json", ("vl_self_attention_cfg",), "attention_bias", False),
        ("processor_config.json", ("processor_kwargs",), "action_space_prompt", True),
        ("processor_config.json", DROID_ACTION, "tactile", {}),
        ("processor_config.json", (*DROID_ACTION, "state"), "pass_through_keys", ["a"]),
        (
            "processor_config.json",
            (*DROID_ACTION, "action", "action_configs", 0),
            "normalization_type",
            "temporal_meanstd",
        ),
    ],
)
def test_an_unknown_key_in_nvidias_files_is_refused(file, path, key, value, copy):
    card = copy(DROID)
    with editing(Path("model", file)) as table:
        for name in path:
            table = table[name]
        table[key] = value
    with pytest.raises(vlatune.InputError, match=f"{file}.*{key}.*file.py:Name"):
        vlatune.load(card, "cpu")


def test_the_keys_of_nvidias_released_base_model_are_known(copy):
    card = copy(LIBERO)
    with editing("model/config.json") as config:
        config |= dict.fromkeys(["random_history_crop", "tune_linear", "use_albumentations"], True)
        config |= dict.fromkeys(["use_future_tokens", "letter_box_transform"], False)
        config |= {"use_vl_self_attention": True, "state_gaussian_noise_std": 0, "rtc_ramp_rate": 6}
    assert vlatune.load(card, "cpu").spec.horizon == 16


@pytest.mark.parametrize(
    "where",
    [
        "config.json",
        "groot_n1_7_pack_inputs_v1",
        "groot_n1_7_vlm_encode_v1",
        "groot_n1_7_action_decode_v1",
    ],
)
def test_an_unknown_key_in_lerobots_files_is_never_ignored(where, copy_of):
    fine_tune = copy_of("groot lerobot")
    if where == "config.json":
        fine_tune.edit(where, lambda config: config.update(use_tactile=True))
    for file in ("policy_preprocessor.json", "policy_postprocessor.json"):
        with editing(fine_tune.path / file) as content:
            for step in content["steps"]:
                if step["registry_name"] == where:
                    step["config"]["use_tactile"] = True
    with pytest.raises(vlatune.InputError, match="use_tactile"):
        vlatune.load(fine_tune.path, "cpu")
