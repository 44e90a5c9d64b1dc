"""The values that each knob may take, as pydantic types."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from vlatune.config import int_range, one_of
from vlatune.errors import match_choice
from vlatune.flow.noise import Noise
from vlatune.flow.solvers import MAX_N, SOLVERS
from vlatune.plugins import is_code_ref

JOINS = ("wait", "splice", "blend", "rtc")  # the ways for a new chunk to take over from the old
SELECTORS = ("first", "medoid", "closest")  # the built-in ways to choose among candidate chunks
MAX_K = 64  # candidate chunks per observation
MAX_DELAY = 1000  # control steps from an observation until its chunk arrives
MEASURED = "measured"  # in place of a delay: use the setting's own latency


def _check_selector(name: str) -> str:
    if is_code_ref(name.strip()):
        return name.strip()
    return match_choice("selector", name, SELECTORS, "; or give file.py:function")


def _check_delay_or_measured(value: Any) -> Any:
    if isinstance(value, str) and value.strip()[:1].isalpha():
        return match_choice("delay", value, [MEASURED], "; or give a number of control steps")
    return int_range(0, MAX_DELAY).func(value)  # type: ignore[call-arg]


Horizon = Annotated[int, int_range(1, 100_000)]  # s, the actions executed from each chunk
Steps = Annotated[int, int_range(1, MAX_N)]  # N, the solver steps
SolverName = Annotated[str, one_of("solver", SOLVERS)]
NoiseName = Annotated[str, AfterValidator(lambda text: str(Noise.parse(text)))]
Delay = Annotated[int, int_range(0, MAX_DELAY)]
DelayOrMeasured = Annotated[int | str, BeforeValidator(_check_delay_or_measured)]
JoinName = Annotated[str, one_of("join", JOINS)]
CandidateCount = Annotated[int, int_range(1, MAX_K)]
Selector = Annotated[str, AfterValidator(_check_selector)]
