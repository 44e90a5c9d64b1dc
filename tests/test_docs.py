"""The manual's commands, programs and links."""

import importlib.util
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import COMMAND, ROOT, run_cli, run_tune

import vlatune
from vlatune.cli.main import app

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("backends/*/*.md")]
PAGES = sorted([*PAGES, ROOT / "reports/reference/README.md"])
# A download, the user's own files, or libfranka's fixed ports, which tests/franka holds.
NEEDS_MORE = re.compile(r"pi0|GR00T|card\.toml|my-(?!policy)|my\.|\./|\$|--robot|run-a|reports/")
SMALLER = {"grid": ["--episodes=2"], "tune": ["--budget=20"], "spread": ["--observations=4"]}
SMALLER |= {"train": ["--steps=5"]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line.strip() for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("vlatune ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_run_in_order_or_at_least_parse(page):
    if page.name == "own-code.md":
        for name, program in zip(("policy", "reach"), blocks(page, "python")[1:], strict=False):
            Path(f"{name}.py").write_text(program)
    if page.name == "serving.md":  # it goes on from tuning.md
        run_tune(s=8, N=10, budget=5, out="run")
    if page.name == "training.md":
        state = np.random.default_rng(0).uniform(0, 500, (100, 5))
        np.savez("demos.npz", state=state, action=state[:, :2], episode_ends=[100])
    for name, *options in commands(page):
        typer.main.get_command(app).commands[name].make_context(name, list(options))
        line = " ".join(options)
        is_absent = "demos.npz" in line and not Path("demos.npz").exists()
        if (
            is_absent
            or NEEDS_MORE.search(line)
            or ("franka" in line and not importlib.util.find_spec("mujoco"))
        ):
            continue
        if name == "serve":
            command = [*COMMAND, name, *options, "--port=0", "--groot-port=0", "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
                is_ready = server.stdout.readline()
                server.terminate()
            assert is_ready
        else:
            quick = [*SMALLER.get(name, []), *["--no-report"] * (name == "grid")]
            done = run_cli(name, *options, *quick)
            assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["own-code.md", "franka.md"])
def test_a_pages_programs_run(name):
    pytest.importorskip("mujoco")
    defined = {}
    for program in blocks(ROOT / "docs" / name, "python"):
        exec(program, defined)
    if name == "franka.md":
        assert defined["targets"].shape == (8, 7)
    else:
        car, episode = defined["Car"](), vlatune.Episode("default", 0, 0)
        assert car.reset(episode, ()).state[1] == 0 < car.step(np.ones(1, "f4"), ()).state[1]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
