"""The values that each knob may take, for grids, cards and profiles alike."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from vlatune.config import StrictModel, int_range, one_of
from vlatune.errors import match_choice
from vlatune.flow.noise import Noise
from vlatune.flow.solvers import MAX_N, SOLVERS
from vlatune.plugins import is_code_ref

JOINS = ("wait", "splice", "blend", "rtc")
SELECTORS = ("first", "medoid", "closest")
MAX_K = 64
MAX_DELAY = 1000
MEASURED = "measured"


def _selector(name: str) -> str:
    if is_code_ref(name.strip()):
        return name.strip()
    return match_choice("selector", name, SELECTORS, "; or give file.py:function")


def _delay(value: Any) -> Any:
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return match_choice("delay", value, [MEASURED], "; or give a number of control steps")
    return int_range(0, MAX_DELAY).func(value)  # type: ignore[call-arg]


Horizon = Annotated[int, int_range(1, 100_000)]
Steps = Annotated[int, int_range(1, MAX_N)]
SolverName = Annotated[str, one_of("solver", SOLVERS)]
NoiseName = Annotated[str, AfterValidator(lambda text: str(Noise.parse(text)))]
Delay = Annotated[int | str, BeforeValidator(_delay)]
JoinName = Annotated[str, one_of("join", JOINS)]
Candidates = Annotated[int, int_range(1, MAX_K)]
Selector = Annotated[str, AfterValidator(_selector)]


class Knobs(StrictModel):
    """One value for each. One that is left out takes the model's value, or the usual one."""

    s: Horizon | None = None
    N: Steps | None = None
    solver: SolverName | None = None
    noise: NoiseName | None = None
    delay: Annotated[int, int_range(0, MAX_DELAY)] | None = None
    join: JoinName | None = None
    K: Candidates | None = None
    select: Selector | None = None
    correct: str | None = None
