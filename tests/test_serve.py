"""`vlatune serve`, with openpi's own client, and GR00T's bytes built here by hand."""

import contextlib
import io
import pickle
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import msgpack
import msgpack_numpy
import numpy as np
import pytest
import zmq
from helpers import own, run_cli, serving, wait_for
from openpi_client import msgpack_numpy as openpi_codec
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import vlatune
from vlatune.control.requests import InferenceRequest
from vlatune.data.sources import read_demos
from vlatune.flow.solvers import SolverConfig
from vlatune.serve.deployment import deploy, warm_up
from vlatune.serve.options import ServeOptions
from vlatune.wire import codecs
from vlatune.wire.openpi import write_request

POSE = ("x", "y", "z", "roll", "pitch", "yaw")
# A server with no grace period that runs out, and no keepalive that would drop a silent client.
PATIENT_SERVER = """
from unittest import mock
from vlatune.cli.main import main

mock.patch("vlatune.serve.server.SHUTDOWN_GRACE_S", 86_400).start()
mock.patch("websockets.asyncio.connection.Connection.start_keepalive").start()
main()
"""


def frame(shade, size=(24, 32)):
    """Dark but for its top right pixel's green."""
    image = np.zeros((*size, 3), np.uint8)
    image[0, -1, 1] = shade
    return image


def libero(state=None, prompt="open", **changes):
    state = np.arange(8.0) if state is None else state
    images = {"observation/image": frame(1), "observation/wrist_image": frame(10)}
    return {"observation/state": state, "prompt": prompt, **images, **changes}


def get(server, path, **headers):
    request = urllib.request.Request(server.openpi.replace("ws", "http") + path, headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def metric(server, name):
    lines = get(server, "/metrics")[1].splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"vlatune_{name} "))


def ask_groot(server, data):
    with zmq.Context() as context, context.socket(zmq.REQ) as link:
        link.rcvtimeo, link.linger = 60_000, 0
        link.connect(server.groot)
        link.send(data)
        return link.recv()


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("echo"))
        with serving("--model", own("LiberoEcho"), "--prompt", "usual") as server:
            patch.undo()
            server.folder = folder
            yield server


def test_openpis_client_solves_push_t():
    with serving("--N", 2) as server:
        client = WebsocketClientPolicy(server.openpi)
        broker, best = ActionChunkBroker(client, client.get_server_metadata()["s"]), []
        env = gymnasium.make("gym_pusht:gym_pusht/PushT-v0")
        for seed in range(5):
            (state, _), rewards, ended = env.reset(seed=seed), [], [False]
            broker.reset()
            while not any(ended):
                action = broker.infer({"observation/state": state, "prompt": ""})["actions"]
                state, reward, *ended, _ = env.step(action)
                rewards.append(reward)
            best.append(max(rewards))
        assert np.median(best) > 0.9
        assert "set it to 8" in server.log()
        assert get(server, "/healthz")[0] == 200


def test_a_libero_request(echo):
    client = WebsocketClientPolicy(echo.openpi)
    assert client.infer(libero())["actions"].tolist() == [[*range(7)], [21] * 7, [4] * 7, [7] * 7]
    assert client.infer(libero(prompt=""))["actions"][2, 0] == len("usual")


def test_a_droid_request():
    request = {
        "observation/exterior_image_1_left": frame(2),
        "observation/wrist_image_left": frame(20),
        "observation/joint_position": np.arange(7.0),
        "observation/gripper_position": np.array([0.5]),
        "prompt": "wipe up",
    }
    with serving("--model", own("DroidEcho"), "--cut", "--s", 3) as server:
        actions = WebsocketClientPolicy(server.openpi).infer(request)["actions"]
    assert actions.tolist() == [[*range(7), 0.5], [42] * 8, [7] * 8]


def test_an_aloha_request_is_answered_and_recorded():
    shades = {"cam_high": 3, "cam_low": 99, "cam_left_wrist": 30, "cam_right_wrist": 99}
    images = {name: frame(shade).transpose(2, 0, 1) for name, shade in shades.items()}
    with serving("--model", own("AlohaEcho"), "--record", "seen") as server:
        client = WebsocketClientPolicy(server.openpi)
        for step in range(3):
            reply = client.infer({"state": np.arange(14) + step, "images": images, "prompt": "ab"})
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert reply["actions"].tolist() == [[*range(2, 16)], [63] * 14, [2] * 14, [15] * 14]
    obs = next(read_demos("seen").observations(np.array([0, 2]), {"wrist": "left_camera"}, [99]))
    assert (obs.state[:, 0].tolist(), obs.prompt) == ([0, 2], ["ab", "ab"])
    assert np.array_equal(obs.images["wrist"][1], frame(30))
    assert vlatune.spread(model=own("AlohaEcho"), data="seen", N=2).observations == 3


def as_npy(array):
    np.save(file := io.BytesIO(), array, allow_pickle=True)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def from_npy(fields):
    return np.load(io.BytesIO(fields["as_npy"])) if "__ndarray_class__" in fields else fields


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    ("encode", "decode"), [(as_npy, from_npy), (msgpack_numpy.encode, msgpack_numpy.decode)]
)
def test_both_groot_codecs_nested_and_flat(echo, encode, decode, is_flat):
    state = {name: np.full((2, 1, 1), n, np.float32) for n, name in enumerate(POSE)}
    state["gripper"] = np.array([[[-1, 0.5]], [[1, 0.5]]])
    history = np.array([[frame(99), frame(1)], [frame(99), frame(2)]])
    video, key = {"image": history, "wrist_image": history[:, 1:] * 10}, "annotation.human.task"
    observation = {"video": video, "state": state, "language": {key: [["a"], ["abc"]]}}
    if is_flat:
        observation = {
            f"{kind}.{k}": v for kind in ("video", "state") for k, v in observation[kind].items()
        }
        observation[key] = ("a", "abc")
    request = {"endpoint": "get_action", "data": {"observation": observation, "options": None}}
    reply = ask_groot(echo, msgpack.packb(request, default=encode))
    actions, _ = msgpack.unpackb(reply, object_hook=decode)
    prefix = "action." * is_flat
    assert actions[prefix + "z"].tolist() == [[[2], [21], [1], [0.5]], [[2], [42], [3], [0.5]]]
    assert actions[prefix + "gripper"][:, 0, 0].tolist() == [1, 0]  # LIBERO's −1 is GR00T's open


def test_groots_other_endpoints_and_no_remote_kill(echo):
    def call(endpoint):
        return msgpack.unpackb(ask_groot(echo, msgpack.packb({"endpoint": endpoint})))

    assert "no endpoint 'kill'" in call("kill")["error"]
    assert (call("ping")["status"], call("reset")) == ("ok", {})
    config = call("get_modality_config")["action"]
    assert config["__ModalityConfig__"]
    assert config["as_json"] == {"delta_indices": [0, 1, 2, 3], "modality_keys": [*POSE, "gripper"]}


def test_a_pickle_is_never_loaded(echo):
    class Marks:
        def __reduce__(self):
            return Path.touch, (echo.folder / "unpickled",)

    array = np.array([Marks()])
    for data in (
        pickle.dumps(array),
        *(msgpack.packb(e(array)) for e in (as_npy, msgpack_numpy.encode)),
    ):
        assert "cannot be read" in msgpack.unpackb(ask_groot(echo, data))["error"]
    assert not (echo.folder / "unpickled").exists()


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (libero(np.full(8, np.nan)), "NaN"),
        (libero(np.zeros(7)), "state of 8 numbers, not 7"),
        (libero("text"), "array of numbers"),
        (libero(prompt=7), "must be text"),
        (libero(**{"observation/image": frame(1) / 255}), "uint8"),
        (libero(**{"observation/image": frame(1, (1, 500))}), "aspect ratio"),
        ({"observation/state": np.zeros(8), "observation/imgae": frame(1)}, "camera 'image'"),
        (libero(prompt="fail"), "could not be served"),
        ([1, 2], "must be a map"),
        (openpi_codec.packb(libero())[:-100], "cannot be read"),
        (msgpack.packb([[0] * 30_000] * 30), "over 50,000 items"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause_and_no_traceback(echo, message, cause):
    with connect(echo.openpi, proxy=None) as link:
        link.recv()
        link.send(message if isinstance(message, bytes) else openpi_codec.packb(message))
        told = link.recv()
    assert cause in told
    assert not any(leak in told for leak in ("Traceback", "secret", ".py"))


def test_an_oversized_message_closes_its_own_connection(echo):
    with connect(echo.openpi, proxy=None) as link, pytest.raises(ConnectionClosed):
        link.recv()
        link.send(bytes(33 * 2**20))
        link.recv()
    assert WebsocketClientPolicy(echo.openpi).infer(libero())["actions"].shape == (4, 7)


def test_requests_gather_into_a_batch_and_a_failing_one_costs_only_its_sender(echo):
    def ask(prompt):
        try:
            return WebsocketClientPolicy(echo.openpi).infer(libero(prompt=prompt))["actions"][2, 0]
        except RuntimeError:
            return None

    for gate, prompts in {"wait1": ["a", "bb", "ccc"], "wait2": ["a", "fail", "ccc"]}.items():
        calls = metric(echo, "batch_size_count")
        with ThreadPoolExecutor(4) as pool:
            blocked = pool.submit(ask, gate)
            wait_for((echo.folder / "waiting").exists)
            others = pool.map(ask, prompts)
            wait_for(lambda: metric(echo, "queued") == 3)  # and the loop answers meanwhile
            (echo.folder / "waiting").rename(echo.folder / gate)
            assert [blocked.result(), *others] == [5, 1, 2 if gate == "wait1" else None, 3]
        wait_for(lambda calls=calls: metric(echo, "batch_size_count") == calls + 2)


def test_the_queue_is_bounded(echo):
    def request(prompt):
        state = {name: np.zeros((1, 1, 1 + (name == "gripper"))) for name in (*POSE, "gripper")}
        video = dict.fromkeys(("image", "image2"), frame(0)[None, None])
        observation = {"state": state, "video": video, "language": {"task": [[prompt]]}}
        return msgpack.packb({"data": {"observation": observation}}, default=as_npy)

    with zmq.Context() as context, context.socket(zmq.DEALER) as link:
        link.rcvtimeo, link.linger = 60_000, 0
        link.connect(echo.groot)
        link.send_multipart([b"", request("wait3")])
        wait_for((echo.folder / "waiting").exists)
        for _ in range(257):
            link.send_multipart([b"", request("")])
        assert "queue is full" in msgpack.unpackb(link.recv_multipart()[1])["error"]
        assert metric(echo, "queued") == 256
        (echo.folder / "waiting").rename(echo.folder / "wait3")
        wait_for(lambda: metric(echo, "queued") == 0)


def test_web_pages_are_refused(echo):
    own_address = echo.openpi.replace("ws", "http")
    for origin in ("https://example.org", "null", "http://127.0.0.1:1"):
        with (
            pytest.raises(InvalidStatus, match="403"),
            connect(echo.openpi, origin=origin, proxy=None),
        ):
            pass
    assert get(echo, "/metrics", Origin="http://rebound.test", Host="rebound.test")[0] == 403
    assert get(echo, "/metrics", Origin=own_address)[0] == 200


def test_a_key_guards_both_protocols_and_sigterm_finishes_what_is_in_flight():
    with serving("--model", own("LiberoEcho"), VLATUNE_API_KEY="sesame") as server:
        for key in (None, "sesam"):
            with pytest.raises(InvalidStatus, match="401"):
                WebsocketClientPolicy(server.openpi, api_key=key)
            reply = ask_groot(server, msgpack.packb({"endpoint": "ping", "api_token": key}))
            assert "Unauthorized" in msgpack.unpackb(reply)["error"]
        assert [get(server, path)[0] for path in ("/healthz", "/metrics")] == [200, 401]

        client = WebsocketClientPolicy(server.openpi, api_key="sesame")
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(client.infer, libero(prompt="wait"))
            wait_for(Path("waiting").exists)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: get(server, "/healthz")[0] != 200)
            Path("wait").touch()
            assert reply.result()["actions"].shape == (4, 7)
        assert server.process.wait(60) == 0
        assert "sesame" not in server.log()


def test_a_client_that_never_reads_cannot_keep_the_server_from_stopping():
    request = InferenceRequest(
        SolverConfig(1, "euler"),
        vlatune.Observation(np.zeros((256, 5))),
        np.zeros((256, 32, 24, 2), "f4"),
    )
    message, sent = codecs.pack(write_request(request, True)), []

    def flood(link):
        with contextlib.suppress(Exception):
            while True:
                sent.append(link.send(message))

    def is_stalled():
        """Whether every buffer is full. A wrong yes could weaken this test, but not fail it."""
        count = len(sent)
        time.sleep(2)
        return len(sent) == count > 2

    launcher = [sys.executable, "-c", PATIENT_SERVER]
    with serving(launcher=launcher) as server, ThreadPoolExecutor(1) as pool:
        link = connect(server.openpi, proxy=None, max_queue=1, max_size=None, ping_interval=None)
        pool.submit(flood, link)

        try:
            wait_for(is_stalled)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: get(server, "/healthz")[0] != 200)
            server.process.send_signal(signal.SIGTERM)  # this one does not wait for replies
            assert server.process.wait(120) == 0
        finally:
            with contextlib.suppress(OSError):
                link.socket.shutdown(socket.SHUT_RDWR)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("profile", "options", "message"),
    [
        (None, {"host": "0.0.0.0"}, "Anyone who can reach"),
        (None, {"model": own("Gaussian"), "delay": 1}, "give the client's rate"),
        ('model = "pusht"\ncheckpoint = "0123"', {}, "checkpoint has changed"),
        ("s = 4", {"N": 2}, "--N would change"),
        ('dtype = "fp32"', {"dtype": "bf16"}, "was measured in fp32"),
        ("format = 2", {}, "has format 2"),
        ("dealy = 2", {}, "Did you mean 'delay'"),
    ],
)
def test_what_cannot_be_served_as_measured_is_refused(profile, options, message):
    if profile:
        (path := Path("tuned.toml")).write_text(profile)
        options = options | {"profile": path}
    with pytest.raises(vlatune.InputError, match=message):
        warm_up(deploy(ServeOptions.parse(options)))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("knobs", "need"),
    [
        ({"delay": 2, "join": "wait", "K": 4, "noise": "scaled:0.5"}, None),
        ({"noise": "frozen"}, "frozen noise"),
        ({"join": "rtc"}, "joining by rtc"),
        ({"delay": 2, "join": "splice"}, "joining by splice"),
        ({"K": 4, "select": "closest"}, "the selector closest"),
    ],
)
def test_what_a_stock_client_cannot_run(knobs, need):
    assert deploy(ServeOptions.parse(knobs)).beyond_stock_clients() == need


def test_a_busy_port_is_bad_input():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_cli("serve", "--port", taken.getsockname()[1])
    assert (done.returncode, "Choose another --port" in done.stderr) == (2, True)
