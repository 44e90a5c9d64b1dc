"""Only an Enter that answers the question may arm the robot."""

import os
import pty
from types import SimpleNamespace

import pytest

import vlatune
from vlatune.robot import operator
from vlatune.robot.messages import RobotSetup
from vlatune.robot.process import ControlProcess

ROBOT = vlatune.RobotFile.read("franka-reach")
QUIET_S = operator.QUIET_S

pytestmark = pytest.mark.unit


@pytest.fixture
def keyboard(request, monkeypatch):
    """Standard input, on a pipe or a terminal. Each question shown gets the next of `answers`."""
    if request.param == "pipe":
        stdin, keys = os.pipe()
    else:
        keys, stdin = pty.openpty()
    board = SimpleNamespace(type=lambda text: os.write(keys, text.encode()), answers=[], shown=[])

    def show(_, question):
        board.shown.append(question)
        board.type(board.answers.pop(0))

    monkeypatch.setattr(operator, "STDIN", stdin)
    monkeypatch.setattr(operator, "QUIET_S", 0.01)
    monkeypatch.setattr(operator, "log", SimpleNamespace(warning=show))
    with operator.Operator() as board.operator:
        yield board
    os.close(stdin)
    os.close(keys)


def arms(keyboard, *answers):
    keyboard.answers += answers
    return keyboard.operator.ask("Enter: arm.", "\n") is not None


@pytest.mark.parametrize("keyboard", ["pipe"], indirect=True)
@pytest.mark.parametrize(
    ("earlier", "answers"),
    [
        ("\n\n\n", ["q\n"]),  # typed ahead
        ("x\n", ["q\n"]),
        ("x", ["\n", "q\n"]),  # this Enter ends the earlier line
        ("", ["no\n", "q\n"]),
        ("", ["\nx\n", "q\n"]),  # a change of mind
        ("x\r\n", ["q\r\n"]),
        ("q\n", []),
    ],
)
def test_on_a_pipe_no_stale_newline_arms(earlier, answers, keyboard):
    keyboard.type(earlier)
    assert not arms(keyboard, *answers)
    assert not keyboard.answers
    assert arms(keyboard, "\n")


@pytest.mark.parametrize("keyboard", ["pipe"], indirect=True)
def test_the_enter_after_a_verdict_does_not_arm(keyboard):
    keyboard.answers.append("S\r\n")
    assert keyboard.operator.ask("s: success.", "sfv") == "s"
    assert not arms(keyboard, "q\n")
    assert arms(keyboard, "\r\n")


@pytest.mark.parametrize("keyboard", ["terminal"], indirect=True)
def test_on_a_terminal_an_enter_from_habit_does_not_arm(keyboard, monkeypatch):
    def wait(readers, _writers, _errors, seconds):
        """The Enter comes 0.2 s after the key, on a clock that stands still."""
        if seconds > 0.2 and habit:
            keyboard.type(habit.pop())
            return readers, [], []
        return [], [], []

    habit = ["\n"]
    monkeypatch.setattr(operator, "QUIET_S", QUIET_S)
    monkeypatch.setattr(operator, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(operator, "select", SimpleNamespace(select=wait))
    keyboard.answers.append("s")
    assert keyboard.operator.ask("s: success.", "sfv") == "s"
    assert not arms(keyboard, "q")
    assert not habit
    assert arms(keyboard, "\n")


@pytest.mark.parametrize("keyboard", ["pipe"], indirect=True)
def test_the_question_that_arms_shows_the_collision_thresholds(keyboard):
    keys = {"collision_torque": 8, "collision_force": [15, 15, 10, 5, 5, 5], "floor": -0.02}
    setup = RobotSetup(vlatune.RobotFile.parse(ROBOT.model_dump() | keys), None, {})
    keyboard.answers.append("q\n")
    assert not ControlProcess(setup, None, keyboard.operator).home()
    assert "8 Nm and 15/15/10/5/5/5 N, and the floor is at -2 cm" in keyboard.shown[0]
