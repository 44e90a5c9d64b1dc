"""Write the setting that `vlatune tune` chose as a profile, which `vlatune serve` can deploy.

A profile is a TOML file that holds a setting, the conditions that it was measured under, and the
evidence for it.
"""

import dataclasses
import logging
from typing import Any

from vlatune.actions import ActionKeys
from vlatune.commands.tune_result import TuneResult
from vlatune.control.profile import Profile
from vlatune.control.setting import Setting
from vlatune.errors import RunError
from vlatune.sweep.defaults import absent_solver_knobs
from vlatune.sweep.session import Session

log = logging.getLogger("vlatune")


def write_profile(session: Session, chosen: Setting, result: TuneResult, model: str | None) -> None:
    """Write `chosen` to `result.profile`, with the conditions under which it was measured.

    `model` is the name by which the policy can be loaded again, or None if it has none.
    """
    setup = session.setup
    spec = setup.policy.spec
    protocol = session.store.fact("protocol")  # the conditions that the run's episodes share
    action_keys = {key: getattr(spec.actions, key) for key in ActionKeys.model_fields}
    profile = Profile.of(
        chosen,
        model=model,
        env=setup.env_arguments["name"],
        checkpoint=protocol["checkpoint"],
        device=protocol["device"],
        dtype=protocol["dtype"],
        prompt=setup.prompt_for(session.tasks),
        state_dim=spec.state_dim,
        **action_keys,
        fingerprint=session.fingerprint,
        evidence=_evidence(session, result),
    )
    profile = profile.model_copy(update=absent_solver_knobs(spec))
    try:
        backup_path = profile.write(result.profile)
    except OSError as error:
        raise RunError(
            f"Cannot write {result.profile}: {error.strerror}. The episodes are stored, so fix "
            "that and run the same command again."
        ) from None
    if backup_path:
        log.info("The folder's previous profile differs, and is kept as %s", backup_path)


def _evidence(session: Session, result: TuneResult) -> dict[str, Any]:
    """Return the profile's [evidence] table. TOML has no null, so None values are left out."""
    confirmation = dataclasses.asdict(result.confirmation) if result.confirmation else {}
    evidence = {
        **confirmation,
        "verdict": result.verdict,
        "summary": result.summary,
        "ms_per_step": result.ms_per_step,
        "default_ms_per_step": result.default_ms_per_step,
        "episodes_used": result.episodes_used,
        "tasks": list(session.tasks),
        "run": str(result.run),
    }
    return {key: value for key, value in evidence.items() if value is not None}
