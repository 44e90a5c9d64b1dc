"""pydantic base classes with one optional field per knob, generated from the table of knobs.

A knob is one inference setting, such as the number of solver steps. A profile is the TOML file in
which `vlatune tune` saves a setting.
"""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import create_model

from vlatune.config import CommaList, Deduplicated, StrictModel, option
from vlatune.control.knobs import FROM_MODEL, KNOBS, Knob


class KnobOptions(StrictModel):
    """The common base of `Knobs` and `Axes`. A knob that the user left out is None."""

    def given_knobs(self) -> dict[str, Any]:
        """Return the knobs that the user gave, by name."""
        values = {name: getattr(self, name, None) for name in KNOBS}
        return {name: value for name, value in values.items() if value is not None}


def _default_help(knob: Knob) -> str:
    if knob.default is FROM_MODEL:
        return "the model's"
    return "none" if knob.default is None else str(knob.default)


def _single_value_field(knob: Knob) -> tuple[Any, Any]:
    help = f"{knob.help} Default: {_default_help(knob)}."
    return knob.value_type | None, option(help, "VALUE", default=None)


def _list_field(knob: Knob) -> tuple[Any, Any]:
    item_type = knob.grid_value_type or knob.value_type
    list_type: Any = Annotated[tuple[item_type, ...], CommaList, Deduplicated]  # type: ignore[valid-type]
    help = f"{knob.help} Default: {knob.grid_default_help or _default_help(knob)}."
    return list_type | None, option(help, "LIST", default=None)


if TYPE_CHECKING:  # a type checker cannot see generated fields, so code calls `given_knobs`

    class Knobs(KnobOptions):
        """One value per knob, as a profile or `vlatune serve` takes them."""

    class Axes(KnobOptions):
        """A list of values per knob. A grid is their product."""

else:
    Knobs = create_model(
        "Knobs",
        __base__=KnobOptions,
        __module__=__name__,
        **{name: _single_value_field(knob) for name, knob in KNOBS.items() if knob.value_type},
    )
    Axes = create_model(
        "Axes",
        __base__=KnobOptions,
        __module__=__name__,
        **{name: _list_field(knob) for name, knob in KNOBS.items()},
    )
