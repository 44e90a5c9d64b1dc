"""`vlatune spread`'s picture: the paths sampled at a few observations, a column for each depth."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon

from vlatune.commands.spread import SampledTrajectories, SpreadResult
from vlatune.errors import InputError
from vlatune.spec import Array

PICTURE = "fans.png"
MOST_COLUMNS = 8
TEE = np.array([[-60, 0], [60, 0], [60, 30], [15, 30], [15, 120], [-15, 120], [-15, 30], [-60, 30]])
GOAL, AGENT_RADIUS = (256, 256, math.pi / 4), 15  # Push-T's, in pixels


def save_spread(result: SpreadResult, fans: Sequence[SampledTrajectories]) -> None:
    columns = min(len(result.rows), MOST_COLUMNS)
    knobs = [{"N": row.N, "solver": row.solver} for row in result.rows]
    reference = knobs.index(dict(result.reference))
    figure = Figure((2.8 * columns, 2.8 * len(fans) + 0.3), layout="constrained")
    grid = figure.subplots(len(fans), columns, squeeze=False, sharex="row", sharey="row")
    for fan, panels in zip(fans, grid, strict=True):
        is_push_t = fan.scene == "pusht" and len(fan.state) == 5 and fan.paths[0].shape[2] == 2
        flat = fan.paths if is_push_t else _in_a_plane(fan.paths)
        for axes, paths in zip(panels, flat, strict=False):
            if is_push_t:
                _draw_push_t(axes, fan.state)
            axes.add_collection(
                LineCollection(list(paths), colors="#e8832a", alpha=0.25, linewidths=1)
            )
            executed = list(paths[:, : paths.shape[1] - fan.horizon + result.s])
            axes.add_collection(LineCollection(executed, colors="#c2185b", alpha=0.5, linewidths=1))
            axes.autoscale_view()
            axes.set(xticks=[], yticks=[], aspect="equal" if is_push_t else "auto")
        if is_push_t:
            points = np.concatenate([fan.state[:4].reshape(2, 2), *flat[reference]])
            middle, reach = (
                (points.min(axis=0) + points.max(axis=0)) / 2,
                np.ptp(points, axis=0).max(),
            )
            left, top, right, bottom = np.ravel(middle + np.array([[-1], [1]]) * (reach / 2 + 60))
            panels[0].set(xlim=(left, right), ylim=(bottom, top))
    for axes, row in zip(grid[0], result.rows, strict=False):
        name = f"N={row.N} " * bool(row.N) + (row.solver or "")
        axes.set_title(f"{name}\nradius {row.radius:.2f}", size=11)
    figure.supxlabel(f"Dark: the first s={result.s} actions", size=10)
    try:
        result.folder.mkdir(parents=True, exist_ok=True)
        figure.savefig(result.folder / PICTURE, dpi=110)
        Path(result.folder, "spread.json").write_text(json.dumps(result.to_dict()))
    except OSError as error:
        raise InputError(
            f"Cannot write into {result.folder}: {error.strerror}. Choose another --out."
        ) from None


def _draw_push_t(axes: Axes, state: Array) -> None:
    for (x, y, angle), colour in ((GOAL, "#b5ebb5"), (state[2:], "#9aa5b1")):
        cos, sin = math.cos(angle), math.sin(angle)
        axes.add_patch(Polygon(TEE @ [[cos, sin], [-sin, cos]] + [x, y], color=colour))
    axes.add_patch(Circle((state[0], state[1]), AGENT_RADIUS, color="#4169e1"))


def _in_a_plane(paths: Sequence[Array]) -> list[Array]:
    """Each [K, n, A] on the two axes along which they all vary most; one axis goes against time."""
    if paths[0].shape[2] == 1:
        steps = np.indices(paths[0].shape)[1]
        return [np.concatenate([steps, part], axis=2) for part in paths]
    points = np.concatenate(paths).reshape(-1, paths[0].shape[2])
    plane = np.linalg.eigh(np.cov(points.T))[1][:, :-3:-1]
    return [part @ plane for part in paths]
