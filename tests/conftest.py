import importlib
import os
from unittest import mock

import pytest

import vlatune

pytest.register_assert_rewrite("helpers")
importlib.import_module("helpers")  # it notes the environment variables before a test changes any


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def brief_timings():
    """The tests share their cores, so timings would be repeated in vain. See test_latency.py."""
    with mock.patch.multiple("vlatune.backends.latency", MAX_SECONDS=0.1, ATTEMPTS=1):
        yield


@pytest.fixture(scope="session")
def libero():
    """Skips where LIBERO, its assets or a renderer is absent, except in CI."""
    from vlatune.envs.libero import setup

    try:
        setup.libero_env("goal", None, setup.DEFAULT_ASSETS)
    except vlatune.InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
