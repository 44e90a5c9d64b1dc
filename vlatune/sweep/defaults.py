"""The values of s and N that a command tries when the user gives none.

A chunk has H actions, s of them are executed, and N is the number of solver steps.
"""

from collections.abc import Iterable

from vlatune.spec import PolicySpec

SHORT_S = 5  # if the default values of s include one this short, no shorter one is added


def default_s(spec: PolicySpec) -> dict[str, int]:
    """Return the values of s to sweep, each under the name that the log gives it.

    A fine-tuned model often states s = H and does far better at a fraction of it, so H/5 is added
    when all the other values are long: above both a third of the chunk and SHORT_S.
    """
    H = spec.horizon
    values = {"the default": spec.s, "H/2": max(H // 2, 1), "H": H}
    if min(values.values()) > max(H / 3, SHORT_S):
        return {"H/5": H // 5, **values}
    return values


def default_N(spec: PolicySpec, small_values: Iterable[int] = (2,)) -> list[int]:
    """Return the numbers of solver steps to try, sorted: the policy's own and `small_values`.

    A policy whose N cannot be changed gets only its own.
    """
    if "N" in absent_solver_knobs(spec):
        return [spec.N]
    return sorted({*small_values, spec.N})


def absent_solver_knobs(spec: PolicySpec) -> dict[str, None]:
    """Map each of N and solver that the policy does not have to None.

    A `Setting` always holds a value for both. Merge this over such values before they are shown to
    a user or passed to the policy.
    """
    return {name: None for name in ("N", "solver") if name in spec.fixed}


def optional_N(spec: PolicySpec, N: int) -> int | None:
    """Return `N`, or None if the policy has no such knob."""
    return None if "N" in absent_solver_knobs(spec) else N
