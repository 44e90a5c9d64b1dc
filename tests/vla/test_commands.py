"""`vlatune check` and `vlatune grid` on a VLA, and downloads through the real hub client."""

import dataclasses
import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import cv2
import numpy as np
import pytest
from helpers import TESTS, run_cli, run_json, stored_episodes

import vlatune
from vlatune.commands import check
from vlatune.config import shipped_files
from vlatune.envs.libero.protocols import PROTOCOLS
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.sweep.options import RunOptions

ARM = f"{TESTS / 'own_env.py'}:Arm"
COMMIT = "0123456789abcdef" * 2 + "01234567"


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's protocol that downloads use, over the folders in `server.root`."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, *rest = parts[2:] if is_api else parts
        root = self.server.root / owner / name
        files = [str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()]
        if not files:
            return self.reply(401, b"", **{"X-Error-Code": "RepoNotFound"})
        if is_api and rest[:1] == ["tree"]:
            tree = [
                {
                    "type": "file",
                    "path": f,
                    "size": (root / f).stat().st_size,
                    "oid": self.tag(root / f),
                }
                for f in files
            ]
            return self.reply(200, json.dumps(tree).encode())
        if is_api:
            info = {
                "id": f"{owner}/{name}",
                "sha": self.commit(),
                "siblings": [{"rfilename": f} for f in files],
            }
            return self.reply(200, json.dumps(info).encode())
        if "GATED" in files:
            return self.reply(403, b"", **{"X-Error-Code": "GatedRepo"})
        if (file := "/".join(rest[2:])) not in files:
            return self.reply(404, b"", **{"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(f"{name}/{file}")
        return self.reply(200, (root / file).read_bytes(), ETag=self.tag(root / file))

    def do_HEAD(self):
        self.do_GET()

    def commit(self):
        """Return the commit that the request pins, or else that of the main branch."""
        pinned = re.search("/([0-9a-f]{40})", self.path)
        return pinned[1] if pinned else COMMIT

    def tag(self, file):
        return hashlib.sha1(file.read_bytes()).hexdigest()

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": self.commit(),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def publish_pi0(hub, copy_of):
    copy = copy_of("pi0")
    name = {"tokenizer_name": "google/paligemma-3b-pt-224"}
    copy.edit(
        "policy_preprocessor.json", lambda content: content["steps"][3]["config"].update(name)
    )
    shutil.move(copy.path / "tokenizer", hub.root / "google/paligemma-3b-pt-224")
    shutil.move(copy.path, hub.root / "lerobot/pi0_libero_finetuned_v044")
    (hub.root / "google/paligemma-3b-pt-224/model.safetensors").touch()


def test_the_pi0_card_downloads_what_it_needs_and_then_works_offline(hub, copy_of):
    publish_pi0(hub, copy_of)
    Path("lerobot").mkdir()  # as beside a clone of it
    found = run_json("check", "--model", "pi0", "--env", ARM)
    assert (found["s"], found["H"]) == ("5, from the card", "50, from chunk_size in config.json")
    assert "pi0_libero_finetuned_v044/model.safetensors" in hub.fetched
    assert "paligemma-3b-pt-224/model.safetensors" not in hub.fetched
    assert (
        run_json("check", "--model", "pi0", "--env", ARM, HF_HUB_OFFLINE="1")["hash"]
        == found["hash"]
    )


def test_a_hub_subfolder_is_fetched_alone(hub, checkpoint):
    for suite in ("libero_10", "libero_goal"):
        shutil.copytree(checkpoint("groot libero"), hub.root / "nvidia/GR00T-N1.7-LIBERO" / suite)
    assert (
        "GR00T N1.7" in run_json("check", "--model", "nvidia/GR00T-N1.7-LIBERO/libero_goal")["kind"]
    )
    assert not any("libero_10" in file for file in hub.fetched)


def test_a_gated_absent_or_unreachable_repository_is_named_with_the_fix(hub, copy_of):
    def refusal(model, **variables):
        done = run_cli("check", "--model", model, **variables)
        assert done.returncode == 2
        return done.stderr

    publish_pi0(hub, copy_of)
    (hub.root / "google/paligemma-3b-pt-224/GATED").touch()
    assert "google/paligemma-3b-pt-224 is gated. Accept its terms" in refusal("pi0")
    assert "pi0_libero_finetuned_v044/model.safetensors" not in hub.fetched
    assert "the hub shows no me/absent" in refusal("me/absent")
    assert "hf download lerobot/pi05_libero_finetuned_v044 --local-dir" in refusal(
        "pi05", HF_HUB_OFFLINE="1"
    )


def test_check_shows_the_image_that_stock_feeds_the_network(checkpoint, stock):
    found = run_json("check", "--model", checkpoint("pi0 relative"), "--env", ARM, "--out", "seen")
    assert "offsets; state [0, 1, 2, 3, 4, 5]" in found["decoding"]
    assert (found["text"], "ran a chunk" in found["simulator"]) == (repr("lift the cube\n"), True)

    import torch
    from own_env import Arm

    frames = Arm().reset(vlatune.Episode("default", 0, 0), ("image", "image2")).images
    batch = {
        f"observation.images.{k}": torch.tensor(v).permute(2, 0, 1)[None] / 255
        for k, v in frames.items()
    }
    views, _ = stock.Stock(checkpoint("pi0 relative")).policy._preprocess_images(batch)
    expected = (torch.cat(views, dim=3)[0].permute(1, 2, 0).numpy() + 1) * 127.5
    (picture,) = Path("seen").glob("*.png")
    assert np.abs(cv2.imread(str(picture))[..., ::-1] - expected).max() <= 0.501


def test_check_exits_non_zero_with_the_fix(checkpoint):
    done = run_cli("check", "--model", checkpoint("groot libero"), "--env", "pusht")
    assert done.returncode == 2
    assert "q01 and q99, clipped" in done.stdout
    assert "does not fit pusht" in done.stderr


@pytest.mark.parametrize("name", ["pi05 relative", "groot lerobot"])
def test_a_grid_runs_and_resumes(name, checkpoint):
    slots = vlatune.load(checkpoint(name)).spec.cameras
    cameras = f"{slots[0]} = 'image'\n{slots[1]} = 'image2'"
    Path("card.toml").write_text(f"checkpoint = '{checkpoint(name)}'\n[cameras]\n{cameras}")
    options = {"model": "card.toml", "env": ARM, "s": "2,12", "N": "1,3", "workers": 2}
    first, second = vlatune.grid(**options, episodes=1), vlatune.grid(**options, episodes=2)
    assert first.run == second.run
    assert len(stored_episodes(second.run)) == 8
    assert all(cell.spread > 0 and cell.latency_ms > 0 for cell in second.cells)


def test_every_shipped_card_is_valid_and_its_actions_have_a_meaning():
    paths = list((TESTS.parent / "backends").rglob("*.toml"))
    # Every name that --model accepts is among the cards that are checked.
    assert {"pusht", *shipped_files("backends")} <= {path.stem for path in paths}
    for path in paths:
        # A policy that ships states the meaning itself.
        assert ModelCard.read(path).action_meaning or vlatune.load(path).spec.action_meaning, path


@pytest.mark.usefixtures("libero")
def test_check_runs_a_lerobot_checkpoint_on_libero_as_it_is(checkpoint):
    findings = dict(check.check(RunOptions(model=str(checkpoint("pi0")), env="libero:long")))
    assert "alphabet soup" in findings["text"]
    assert "ran a chunk" in findings["simulator"]


def test_the_groot_card_has_a_checkpoint_for_each_suite():
    card = ModelCard.read(TESTS.parent / "backends/groot.toml")
    assert card.checkpoint_for(None) == card.checkpoint_for("libero:long") == card.checkpoint
    assert card.checkpoint_for("libero:goal").endswith("/libero_goal")
    with pytest.raises(vlatune.InputError, match="environment for this card: 'libero:all'"):
        vlatune.grid(model="groot", env="libero:all")


@pytest.mark.parametrize("name", ["pi0", "pi05", "groot libero"])
def test_each_family_sweeps_on_libero(libero, checkpoint, monkeypatch, name):
    short_protocol = dataclasses.replace(
        PROTOCOLS["openpi"], limits={"long": 9}
    )  # 520 would take minutes
    monkeypatch.setitem(PROTOCOLS, "openpi", short_protocol)
    options = {"env": "libero:long", "tasks": 2, "s": [5, 8], "N": 2, "episodes": 1, "workers": 1}
    rows = stored_episodes(vlatune.grid(model=checkpoint(name), **options).run)
    assert [row[5:7] for row in rows] == [(9, 2), (9, 2)]
    five, eight = (np.frombuffer(row[7], "<f4").reshape(9, 7) for row in rows)
    assert np.isclose(five, eight, atol=1e-4).all(axis=1).tolist() == [True] * 5 + [False] * 4
