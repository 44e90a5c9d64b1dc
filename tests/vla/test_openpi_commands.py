"""The commands on openpi's checkpoints, and openpi's own client against `vlatune serve`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, run_json, serving, stored_episodes
from openpi_checkpoints import LORA, PI0, PI05, TOKENIZER, difference, inputs, unpack, write_card
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

import vlatune
from vlatune.commands.export import export
from vlatune.models.loading import absolute_model_ref

ARM = f"{TESTS / 'own_env.py'}:Arm"


@pytest.fixture(autouse=True)
def checkpoints(in_scratch_folder, monkeypatch):
    unpack(monkeypatch)


@pytest.mark.usefixtures("in_process_workers")
def test_check_grid_and_spread_run_on_a_jax_checkpoint():
    findings = run_json("check", "--model", PI05, "--env", ARM)
    assert findings["kind"] == "pi0.5 (openpi JAX)"
    assert findings["H"] == "10, from openpi's config pi05_libero"
    assert "ran a chunk" in findings["simulator"]

    options = {"model": LORA, "env": ARM, "workers": 1}
    result = vlatune.grid(**options, s="4,12", N="1,2", episodes=1, report=False)
    assert len(stored_episodes(result.run)) == 4

    arguments = ["--model", PI0, "--env", ARM, "--N=1,2", "--samples=2", "--observations=2"]
    assert run_json("spread", *arguments)


def test_both_of_openpis_aloha_clients_are_served():
    """Neither sends a prompt. The simulator's has one camera, and the robot's reads reset_pose."""
    frame = np.zeros((3, 224, 224), np.uint8)
    simulator = {"state": np.zeros(14), "images": {"cam_high": frame}}
    cameras = ("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist")
    robot = {"state": np.zeros(14), "images": dict.fromkeys(cameras, frame)}
    keys = {"cameras": {"base_0_rgb": "cam_high"}, "prompt": "lift the cube"}
    with serving("--model", write_card(PI0, keys, config="pi0_aloha")) as server:
        client = WebsocketClientPolicy(server.openpi)
        assert client.get_server_metadata()["reset_pose"] == [0, -1.5, 1.5, 0, 0, 0]
        assert client.get_server_metadata()["vlatune"]["prompt"] == "lift the cube"
        for request in (simulator, robot):
            assert ActionChunkBroker(client, 25).infer(request)["actions"].shape == (14,)


def test_an_export_keeps_alohas_conversion_its_tokenizer_and_its_prompt(monkeypatch):
    """None of those is in the graphs, which test_onnx.py covers, so torch stands in for them."""
    pytest.importorskip("onnxscript")
    card = write_card(PI0, config="pi0_aloha_towel")
    network = vlatune.load(card, "cpu").network
    monkeypatch.setattr("vlatune.models.vla.family._write_graphs", lambda *_: None)
    monkeypatch.setattr("vlatune.models.vla.family.OnnxNetwork", lambda *_: network)
    export(card, Path("export"))
    for folder in ("checkpoints", "tokenizer", "openpi-cache"):
        shutil.rmtree(folder)
    assert difference("export", "pi0_aloha_towel") < 1e-4
    assert vlatune.load("export", "cpu").reset_pose == (0, -1.5, 1.5, 0, 0, 0)


def test_lerobots_last_checkpoint_is_used_and_pinned_to_its_step(checkpoint):
    steps = Path("outputs/train/x/checkpoints").absolute()
    shutil.copytree(checkpoint("pi0 relative"), steps / "000100/pretrained_model")
    (steps / "000100/training_state").mkdir()
    (steps / "last").symlink_to("000100")
    model = "outputs/train/x/checkpoints/last"
    policy = vlatune.load(model, "cpu")
    assert absolute_model_ref(model) == str(steps / "000100/pretrained_model")
    (steps / "last").unlink()
    assert policy.checkpoint_hash() == vlatune.load(checkpoint("pi0 relative")).checkpoint_hash()


def test_a_lerobot_checkpoint_takes_the_sentencepiece_file(checkpoint):
    import sentencepiece

    card = f"checkpoint = '{checkpoint('pi0 relative')}'\ntokenizer = 'tokenizer'"
    Path("card.toml").write_text(card)
    policy = vlatune.load("card.toml", "cpu")
    obs, _ = inputs(policy.spec, "lift the cube")
    model = sentencepiece.SentencePieceProcessor(model_file=TOKENIZER)
    expected = [model.bos_id(), *model.encode("lift the cube"), model.piece_to_id("\n")]
    assert policy.processor.tokenizer("lift the cube\n")["input_ids"] == expected
    assert np.isfinite(policy.sample(obs, 1)).all()
