"""Every knob in the table reaches the commands, the files and the results."""

import dataclasses

import pytest

from vlatune.cli.main import app
from vlatune.control.knobs import KNOBS
from vlatune.control.profile import Profile
from vlatune.runs.results import CellResult
from vlatune.serve.options import ServeOptions
from vlatune.sweep.options import GridOptions

pytestmark = pytest.mark.unit


def flags_of(command):
    return {flag for option in app.get_command(None, command).params for flag in option.opts}


def test_the_table_has_every_released_knob():
    released = {"s", "N", "solver", "noise", "delay", "join", "K", "select", "correct", "phases"}
    assert released <= set(KNOBS)


@pytest.mark.parametrize("knob", KNOBS)
def test_a_knob_can_be_swept_filtered_and_read_from_a_result(knob):
    for command in ("grid", "tune", "video"):
        assert f"--{knob.replace('_', '-')}" in flags_of(command)
    assert knob in GridOptions.model_fields
    assert knob in {field.name for field in dataclasses.fields(CellResult)}


@pytest.mark.parametrize("knob", [knob for knob in KNOBS if knob != "phases"])
def test_a_knob_can_be_served_from_an_option_or_a_profile(knob):
    assert f"--{knob.replace('_', '-')}" in flags_of("serve")
    assert knob in ServeOptions.model_fields
    assert knob in Profile.model_fields
