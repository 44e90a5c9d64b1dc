"""A profile: a setting, and what it was measured under. docs/serving.md lists its keys."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from vlatune.actions import ActionKeys
from vlatune.config import int_range, read_toml, resolve_code_ref, resolve_model_ref
from vlatune.control.fingerprint import Fingerprint
from vlatune.control.knobs import Knobs
from vlatune.control.phases import MAX_PHASES, Phase, Phases
from vlatune.control.setting import KNOBS, Setting
from vlatune.errors import InputError
from vlatune.plugins import absolute_code_ref
from vlatune.spec import PolicySpec

FORMAT = 1


class Profile(ActionKeys, Knobs):
    format: int = FORMAT
    model: str | None = None
    checkpoint: str | None = None  # its hash
    code: str | None = None  # the hash of the functions that it names
    env: str | None = None
    prompt: str = Field("", max_length=10_000)
    device: str | None = None
    dtype: str | None = None
    state_dim: Annotated[int, int_range(1, 100_000)] | None = None
    phase_function: str | None = None
    phases: tuple[Phase, ...] = Field((), max_length=MAX_PHASES)
    fingerprint: Fingerprint | None = None
    evidence: dict[str, Any] = Field(default_factory=dict)  # for people; never read back

    @model_validator(mode="after")
    def _phases_are_sound(self) -> Self:
        if self.phase_function and not self.phases:
            raise ValueError("phase_function needs [[phases]] to choose from.")
        self.named_phases("")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_toml(path := path.expanduser())
        if str(values.get("format", FORMAT)) != str(FORMAT):
            raise InputError(
                f"{path} has format {values['format']!r}, and this vlatune reads format {FORMAT}. "
                "Upgrade vlatune."
            )
        profile = cls.parse(values, path)
        places = profile.model_dump(
            include={"model", "select", "correct", "phase_function"}, exclude_none=True
        )
        for key, name in places.items():
            find = resolve_model_ref if key == "model" else resolve_code_ref
            places[key] = absolute_code_ref(find(path, name.strip()))
        return profile.model_copy(update=places)

    @classmethod
    def of(cls, setting: Setting, **facts: Any) -> Self:
        values = {knob: getattr(setting, knob) for knob in KNOBS if knob != "phases"}
        if setting.phases:
            values |= {"phases": setting.phases.phases, "phase_function": setting.phases.function}
        return cls(**facts, **values, code=setting.code or None)

    def write(self, path: Path) -> Path | None:
        """A different file that lies there may have been edited: it moves to the path returned."""
        import tomli_w

        text = tomli_w.dumps({"format": FORMAT, **self.model_dump(exclude_defaults=True)}).encode()
        (partial := path.with_suffix(".partial")).write_bytes(text)
        kept = None
        if path.exists() and path.read_bytes() != text:
            names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
        partial.replace(path)
        return kept

    def named_phases(self, label: str) -> Phases | None:
        values = {
            "label": label or "phases",
            "phases": self.phases,
            "function": self.phase_function,
        }
        return Phases.parse(values) if self.phases else None

    def setting(self, policy: PolicySpec) -> Setting:
        usual: dict[str, Any] = {"s": policy.s, "N": policy.N}
        stated = self.model_dump(include=set(KNOBS) - {"phases"}, exclude_none=True)
        return Setting(**usual | stated, phases=self.named_phases(""))
