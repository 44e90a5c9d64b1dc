"""`vlatune tune`: race the cells, confirm the winner on fresh episodes, and write a profile."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.actions import ActionKeys
from vlatune.backends.base import Backend
from vlatune.backends.latency import require_delay
from vlatune.control.knobs import MEASURED
from vlatune.control.profile import Profile
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError
from vlatune.models.loading import absolute_model_ref
from vlatune.runs.coverage import seen_by_grids
from vlatune.runs.results import RunResults
from vlatune.spec import Array
from vlatune.stats.confirmation import UNSURE, Confirmation, confirm
from vlatune.stats.interaction import edge_note
from vlatune.stats.race import RACE_SHARE, is_for_the_race, race
from vlatune.sweep.options import Axes, TuneOptions
from vlatune.sweep.plan import Plan, cells_of
from vlatune.sweep.session import Progress, Session, open_session
from vlatune.sweep.setup import load_setup

MOST_HALVINGS = 10  # later looks add under 0.003% each to the chance of a false claim
PROFILE = "tuned.toml"
DEFAULT_WINS = "keep the default"
PLANAR_ACTIONS = 2  # so few leave no room for a gripper

log = logging.getLogger("vlatune")


@dataclass(frozen=True)
class RaceResult:
    """A cell's part in the race. The winner's rate flatters it, since it was picked for it."""

    setting: Mapping[str, Any]
    ms_per_step: float
    episodes: int = 0
    success: float | None = None


@dataclass(frozen=True)
class TuneResult:
    run: Path
    profile: Path
    chosen: Mapping[str, Any]
    default: Mapping[str, Any]
    verdict: str
    summary: str
    ms_per_step: float
    default_ms_per_step: float
    confirmation: Confirmation | None  # of the race's winner; None if that was the default
    episodes_used: int
    race: tuple[RaceResult, ...]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {**dataclasses.asdict(self), "run": str(self.run), "profile": str(self.profile)}


def run_tune(
    options: TuneOptions, loaded: Backend | None, progress: Callable[[Progress], None]
) -> TuneResult:
    if len(options.delay or ()) > 1:
        raise InputError("The delay is the robot's, and not a choice to tune. Give one --delay.")
    if options.episodes:
        log.info("episodes is for a grid; here --budget decides")
    setup = load_setup(options, loaded)
    policy = setup.policy
    plan = Plan.make(options.model_copy(update={"episodes": 1}), policy, setup.env)
    own_N = None if "N" in policy.spec.fixed else policy.spec.N
    own_s, first = policy.spec.s, plan.cells[0]
    if setup.env.robot:  # which runs only an s that was given
        own_s = min((cell.s for cell in plan.cells), key=lambda s: abs(s - policy.spec.s))
    delay = MEASURED if first.is_measured else first.delay
    join = (
        first.join if len(options.given_knobs().get("join", ())) == 1 else None
    )  # a lone one is the client's need
    (default,) = cells_of(
        Axes.parse({"s": own_s, "N": own_N, "delay": delay, "join": join}), policy
    )
    if options.budget < (least := math.ceil(max(plan.size / RACE_SHARE, 5 * len(plan.tasks)))):
        raise InputError(
            f"A budget of {options.budget:,} cannot try {len(plan.cells)} cells on "
            f"{len(plan.tasks)} tasks and confirm one. Give --budget {least:,} or far more."
        )
    with open_session(options, setup, plan, options.budget, loaded) as session:
        entered = [default, *plan.cells]
        if options.delay is None and policy.spec.rate_hz and not setup.env.robot:
            default, *cells = _as_served(session, entered, options)
        else:
            default, *cells = session.measured(entered)
        tuner = Tuner(session, options, progress)
        result = tuner.tune(cells, default, None if loaded else absolute_model_ref(options.model))
        session.store.put_fact("tune", {"command": session.command, **result.to_dict()})
        return result


def _as_served(
    session: Session, cells: Sequence[Setting], options: TuneOptions
) -> tuple[Setting, ...]:
    """The default and the other `cells`, at the delays with which this machine can serve them.

    Stock clients stand still while they wait for a chunk, so that is the join unless one is given.
    """
    joins = [cell.join if "join" in options.given_knobs() else "wait" for cell in cells]
    if len(options.given_knobs().get("join", ())) > 1:
        joins[0] = "wait"
    delayed = [
        dataclasses.replace(cell, join=join, is_measured=True)
        for cell, join in zip(cells, joins, strict=True)
    ]
    session.latency_meter.measure(cells)
    delays = [session.latency_meter.delay(cell, may_be_zero=True) for cell in delayed]
    if not any(delays):
        return session.measured(cells)
    spec = session.setup.policy.spec
    if "wait" in joins and spec.action_dim > PLANAR_ACTIONS and spec.actions.might_drop_grip:
        raise InputError(
            "The robot must stand still while a call runs, and nothing says which actions are the "
            "gripper's, so it would drop what it holds. State `gripper` in the card or the spec. "
            "If it has no gripper, add --delay measured --join wait."
        )
    log.info(
        "  a call takes up to %d control steps at %g Hz here, so each cell runs at its own "
        "measured delay, joined by %s. To tune for another machine, give its --delay",
        max(delays),
        session.setup.policy.spec.rate_hz,
        ", ".join(dict.fromkeys(joins)),
    )
    return session.measured(delayed, may_be_zero=True)


class Tuner:
    """Episodes are dealt one for each task at a time, so that every cell meets the same mix."""

    def __init__(
        self, session: Session, options: TuneOptions, progress: Callable[[Progress], None]
    ) -> None:
        self._session, self._options, self._progress = session, options, progress
        self._tasks, self._used = len(session.tasks), 0
        self._racing = int(options.budget * RACE_SHARE) // self._tasks
        self._starts = session.setup.env.spec.starts
        self._race_indices = self._indices(0, for_the_race=True)

    def tune(self, cells: Sequence[Setting], default: Setting, model: str | None) -> TuneResult:
        limit, margin = self._options.max_ms_per_step or math.inf, self._options.margin / 100
        costs = {cell: self._cost(cell) for cell in (default, *cells)}
        entrants = [cell for cell in cells if costs[cell] <= limit]
        if not entrants:
            raise InputError(
                f"No cell is within {limit:g} ms a step; the cheapest takes "
                f"{min(map(costs.__getitem__, cells)):.3g}. Try a longer --s or a smaller --N."
            )
        self._warn_of_stalls(entrants)
        self._session.log_eta(dict.fromkeys(entrants, self._options.budget // len(entrants)))
        winner, raced = self._race(entrants, costs, margin)
        is_cheaper = costs[winner] < costs[default]
        found = None if winner == default else self._confirm(winner, default, is_cheaper, margin)
        is_proven = found is not None and found.supports_a_change
        chosen = winner if is_proven or costs[default] > limit else default
        horizon = self._session.setup.policy.spec.horizon
        sentences = [
            _finding(winner, default, found),
            _decision(chosen, default, is_proven),
            edge_note(winner, cells, horizon),
        ]
        self._progress(Progress(self._used, self._used, 1.0))
        knobs, folder = self._run_results().knobs, self._session.store.folder
        result = TuneResult(
            *(folder, folder / PROFILE, knobs(chosen), knobs(default)),
            found.verdict if found else DEFAULT_WINS,
            " ".join(filter(None, sentences)),
            *(costs[chosen], costs[default], found, self._used),
            tuple(RaceResult(knobs(cell), costs[cell], *raced.get(cell, ())) for cell in cells),
        )
        self._write_profile(chosen, result, model)
        return result

    def _indices(self, first: int, for_the_race: bool) -> Array:
        """From `first` on, and more than the budget can use."""
        count = 2 * self._options.budget // self._tasks + 2 * (self._starts or 1) + 10
        indices = first + np.arange(count)
        return indices[is_for_the_race(indices, self._starts) == for_the_race]

    def _warn_of_stalls(self, cells: Sequence[Setting]) -> None:
        """A delay that was given may be another machine's, so it is not refused."""
        rate_hz = self._session.setup.policy.spec.rate_hz
        for cell in cells:
            if cell.is_measured or not rate_hz:
                continue
            try:
                require_delay(cell, rate_hz, self._session.latency_meter.timings_ms(cell))
            except InputError as error:
                log.warning("`vlatune serve` would refuse %s here. %s", cell, error)
                return

    def _race(
        self, cells: Sequence[Setting], costs: dict[Setting, float], margin: float
    ) -> tuple[Setting, dict[Setting, tuple[int, float]]]:
        """The winner, and each cell's episodes and success rate."""

        def play(trials: Array) -> Array:
            dealt = [self._race_indices[: count // self._tasks] for count in trials]
            outcomes = self._play(dict(zip(cells, dealt, strict=True)), spent=0)
            return np.array([won.sum() for won in outcomes])

        prices = np.array([costs[cell] for cell in cells])
        batches = self._racing if len(cells) > 1 else 1
        best, trials = race(play, prices, batches, self._tasks, margin)
        rates = (play(trials) / trials).tolist()
        return cells[best], dict(zip(cells, zip(trials.tolist(), rates, strict=True), strict=True))

    def _confirm(
        self, winner: Setting, default: Setting, is_cheaper: bool, margin: float
    ) -> Confirmation:
        # The user may have picked the cells by a grid's episodes, so those prove nothing.
        seen = seen_by_grids(self._session.store)
        unseen = self._indices(max(seen.values(), default=0), for_the_race=False)
        fresh = unseen[: (self._options.budget - self._used) // self._tasks // 2]
        ours, theirs = self._play({winner: fresh, default: fresh}, spent=self._used)
        starts = self._run_results(fresh[-1] + 1).starts[:, fresh].ravel()
        store, look = self._session.store, [winner.stored(), default.stored(), ours.size]
        earlier_cells = 0
        if seen:
            look.append(int(fresh[0]))
        if self._starts and self._starts > 1:  # new episodes may still repeat the grid's starts
            lowest = int((fresh % self._starts).min())
            earlier_cells = sum(count > lowest for cell, count in seen.items() if cell != default)
        looks = list(dict.fromkeys([*(store.fact("looks") or ()), text := json.dumps(look)]))
        store.put_fact("looks", looks)
        earlier = min(looks.index(text), MOST_HALVINGS)
        return confirm(
            ours.ravel(), theirs.ravel(), starts, is_cheaper, margin, earlier, earlier_cells
        )

    def _play(self, dealt: Mapping[Setting, Array], spent: int) -> list[Array]:
        """Each cell's successes [tasks, n] at its indices. What is already stored is not run."""
        budget = self._options.budget
        missing = self._session.ask_for(dealt)
        self._used = spent + self._tasks * sum(map(len, dealt.values()))
        if to_run := sum(int(mask.sum()) for mask in missing.values()):
            before = self._used - to_run
            self._session.play(
                missing,
                lambda done, part: self._progress(
                    Progress(before + done, budget, min((before + part * to_run) / budget, 0.99))
                ),
            )
        run_results = self._run_results(max(indices[-1] for indices in dealt.values()) + 1)
        return [run_results.outcomes(cell).success[:, indices] for cell, indices in dealt.items()]

    def _cost(self, cell: Setting) -> float:
        """Its amortized latency. With phases that depends on their shares, so an episode runs."""
        if not cell.phases:
            return self._run_results().cost(cell).ms_per_step
        self._play({cell: self._race_indices[:1]}, spent=0)
        return self._run_results().cost(cell, self._run_results().tallies(cell)).ms_per_step

    def _run_results(self, episodes: int = 1) -> RunResults:
        return RunResults(self._session.store, self._session.tasks, int(episodes))

    def _prompt(self) -> str:
        """A robot file's tasks have their own. Of several, none stands for all."""
        setup, tasks = self._session.setup, self._session.tasks
        if (robot := setup.env.robot) and robot.tasks:
            return robot.tasks[tasks[0]] if len(tasks) == 1 else ""
        return setup.prompt

    def _write_profile(self, chosen: Setting, result: TuneResult, model: str | None) -> None:
        protocol, policy = self._session.store.fact("protocol"), self._session.setup.policy.spec
        found = dataclasses.asdict(result.confirmation) if result.confirmation else {}
        evidence = {
            **found,
            "verdict": result.verdict,
            "summary": result.summary,
            "ms_per_step": result.ms_per_step,
            "default_ms_per_step": result.default_ms_per_step,
            "episodes_used": result.episodes_used,
            "tasks": list(self._session.tasks),
            "run": str(result.run),
        }
        profile = Profile.of(
            chosen,
            model=model,
            env=self._session.setup.env_arguments["name"],
            **{key: protocol[key] for key in ("checkpoint", "device", "dtype")},
            prompt=self._prompt(),
            state_dim=policy.state_dim,
            **{key: getattr(policy.actions, key) for key in ActionKeys.model_fields},
            fingerprint=self._session.fingerprint,
            evidence={key: value for key, value in evidence.items() if value is not None},
        ).model_copy(update=dict.fromkeys({"N", "solver"} & set(policy.fixed)))
        try:
            if kept := profile.write(result.profile):
                log.info("The profile that was there differs, and is kept as %s", kept)
        except OSError as error:
            raise RunError(
                f"Cannot write {result.profile}: {error.strerror}. The episodes are stored, and "
                "the same command will write it."
            ) from None


def _finding(winner: Setting, default: Setting, found: Confirmation | None) -> str:
    if found is None:
        return f"The model's default, {default}, won the race: {DEFAULT_WINS}."
    more = ""
    if found.more_episodes:
        budget = round((2 * found.episodes + found.more_episodes) / (1 - RACE_SHARE))
        more = f"; about {found.more_episodes:,} more episodes, which --budget {budget} would give"
    elif found.verdict == UNSURE:
        more = "; that would take more starts or tasks, since repeats of these add too little"
    low, high = found.gain_ci
    widened = ""
    if found.earlier_looks:
        widened += ", widened for this run's earlier confirmations"
    if found.earlier_cells > 1:
        widened += f", allowing for {found.earlier_cells} cells that a grid ran from these starts"
    return (
        f"{winner} against the default, {default}: {found.verdict}{more}. On {found.episodes:,} "
        f"fresh episodes each it solved {found.success:.1%} against {found.default_success:.1%}, "
        f"a gain of {found.gain * 100:+.1f} pp "
        f"(95% interval {low * 100:+.1f} to {high * 100:+.1f}{widened})."
    )


def _decision(chosen: Setting, default: Setting, is_proven: bool) -> str:
    if chosen == default:
        return f"The profile holds the default, {default}."
    if is_proven:
        return f"The profile holds {chosen}."
    return f"The profile holds {chosen}, because the default is over --max-ms-per-step."
