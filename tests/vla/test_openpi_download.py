"""Downloads of openpi's checkpoints, from a stand-in for Google Cloud Storage on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from openpi_checkpoints import PI0, PI05, TOKENIZER, difference, unpack, write_card

import vlatune

RELEASE = "openpi-assets/checkpoints/pi05_libero"
ADDRESS = f"gs://{RELEASE}"
PAGE_SIZE = 5


class Storage(BaseHTTPRequestHandler):
    """Serves `server.files`, a mapping from BUCKET/NAME to bytes, as the storage service does."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Range")))
        assert "Authorization" not in self.headers
        url = urlsplit(self.path)
        path = unquote(url.path).removeprefix("/")
        if not path.startswith("storage/v1/b/"):
            return self.send_file(path)
        bucket, _, name = path.removeprefix("storage/v1/b/").partition("/o")
        if bucket == "private":
            return self.reply(401, b"")
        if name:
            return self.reply(200, json.dumps(self.describe(bucket + name)).encode())
        query = dict(parse_qsl(url.query))
        keys = sorted(k for k in self.server.files if k.startswith(f"{bucket}/{query['prefix']}"))
        start = int(query.get("pageToken", 0))
        page = {"items": [self.describe(key) for key in keys[start : start + PAGE_SIZE]]}
        if start + PAGE_SIZE < len(keys):
            page["nextPageToken"] = str(start + PAGE_SIZE)
        return self.reply(200, json.dumps(page if keys else {}).encode())

    def describe(self, key):
        content = self.server.files[key]
        md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
        return {"name": key.partition("/")[2], "size": str(len(content)), "md5Hash": md5}

    def send_file(self, key):
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        content = self.server.files[key][start:]
        damage = self.server.damage.pop(key, bytes)
        self.reply(206, damage(content), len(content))

    def reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def storage(in_scratch_folder, monkeypatch):
    """Publish pi05_libero and the tokenizer, and leave no local copy of either."""
    unpack(monkeypatch)
    shutil.rmtree("openpi-cache")
    shutil.move(PI05, "original")
    files = {
        "big_vision/paligemma_tokenizer.model": Path(TOKENIZER).read_bytes(),
        f"{RELEASE}/": b"",  # a marker of a folder
        f"{RELEASE}/train_state/large": b"never needed",
        f"{RELEASE}_pytorch/config.json": b"{}",
        **published("original", RELEASE),
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Storage) as server:
        server.files = files
        server.requests = []
        server.damage = {}
        monkeypatch.setenv("VLATUNE_GCS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def published(folder, release):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {f"{release}/{path.relative_to(folder)}": path.read_bytes() for path in paths}


def was_requested(storage, part):
    return any(part in path for path, _ in storage.requests)


def refused(model, message):
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load(model, "cpu")


def test_a_released_name_downloads_once_and_then_needs_no_network(storage):
    assert difference("pi05_libero", PI05) < 1e-4
    assert not was_requested(storage, "train_state")
    storage.requests.clear()
    local_copy = write_card("original", config="pi05_libero")
    models = [local_copy, "pi05_libero", ADDRESS, f"{ADDRESS}/", f"{ADDRESS}/params"]
    assert len({vlatune.load(model, "cpu").checkpoint_hash() for model in models}) == 1
    assert not storage.requests


def test_a_base_model_needs_a_config_before_its_weights_download(storage):
    storage.files |= published(PI0, "openpi-assets/checkpoints/pi0_base")
    refused("gs://openpi-assets/checkpoints/pi0_base", "names no config")
    assert not was_requested(storage, "ocdbt")
    assert difference("pi0_aloha", "pi0_aloha") < 1e-4
    card = write_card("gs://openpi-assets/checkpoints/pi0_base", config="pi0_droid")
    assert difference(card, "pi0_droid") < 1e-4


def test_openpis_own_cache_is_used(storage):
    shutil.copytree("original", f"openpi-cache/{RELEASE}")
    shutil.copytree("tokenizer", "openpi-cache/big_vision")
    assert difference(ADDRESS, PI05) < 1e-4
    assert not storage.requests


def test_the_params_that_openpis_training_cached_are_not_downloaded_again(storage):
    shutil.copytree("original/params", f"openpi-cache/{RELEASE}/params")
    assert difference(ADDRESS, PI05) < 1e-4
    assert was_requested(storage, "norm_stats.json")
    assert not was_requested(storage, "params/")


def test_a_cut_download_continues_and_a_damaged_one_is_not_kept(storage):
    largest = max(storage.files, key=lambda key: len(storage.files[key]))
    storage.damage[largest] = lambda content: content[::-1]
    refused(ADDRESS, "arrived damaged")
    storage.damage[largest] = lambda content: content[:1000]
    refused(ADDRESS, "run this again to continue")
    assert difference(ADDRESS, PI05) < 1e-4
    assert (f"/{largest}", "bytes=1000-") in storage.requests


def test_damage_in_the_cache_is_mended_or_its_place_is_named(storage):
    vlatune.load(ADDRESS, "cpu")
    cached = Path("cache/vlatune/gs", RELEASE).absolute()
    (cached / ".listing").write_text("")
    assert difference(ADDRESS, PI05) < 1e-4
    manifest = cached / "params/manifest.ocdbt"
    manifest.write_bytes(bytes(manifest.stat().st_size))
    refused(ADDRESS, f"{cached}/params: .*damaged.*delete it")


def test_a_wrong_or_private_address_is_named_with_the_fix(storage):
    refused(f"{ADDRESS[:-1]}", "nothing at gs://openpi-assets/checkpoints/pi05_liber. Check")
    refused("gs://private/run", "without a login.*gcloud storage cp -r gs://private/run DIR")
    refused("gs://openpi-assets", "as gs://BUCKET/FOLDER")
    refused("gs://openpi-assets/../x", "as gs://BUCKET/FOLDER")
    refused(write_card(ADDRESS, {"revision": "main"}), "a revision is for a hub id")
