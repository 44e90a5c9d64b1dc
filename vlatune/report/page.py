"""`vlatune report`: writes a self-contained HTML page, CSV files and JSON from stored runs."""

import base64
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from vlatune.commands.video import FOLDER as VIDEO_FOLDER
from vlatune.errors import InputError
from vlatune.report import columns, exports, figures
from vlatune.report.findings import RunReport, protocol_differences
from vlatune.report.standings import CrossRunComparison, standings
from vlatune.runs.store import read_store, unwritable_folder_error
from vlatune.stats.intervals import format_interval

PAGE = "report.html"
MAX_RUNS = 16
MAX_HEAT_MAPS = 12
MAX_VIDEO_BYTES = 50 * 10**6  # Per run. Videos past this are named in the page, but not embedded.


def write_report(
    folders: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Write the report of the runs in `folders`, and return the JSON data that `--json` prints.

    The files go into `out`. The default is the run's own folder, or reports/comparison for
    several runs.
    """
    paths = list(dict.fromkeys(Path(folder).expanduser() for folder in folders))
    if not 1 <= len(paths) <= MAX_RUNS:
        raise InputError(f"A report takes from 1 to {MAX_RUNS} runs, not {len(paths)}.")
    with contextlib.ExitStack() as stack:
        runs = [RunReport(stack.enter_context(read_store(path))) for path in paths]
        folder = Path(out).expanduser() if out else _default_folder(runs)
        names = _run_names(runs)
        cross_run = standings(runs, names)
        verdict = cross_run.verdict if len(runs) > 1 else None
        content = {"verdict": verdict, **exports.as_json(runs)}
        page = _render(runs, names, cross_run, content["paired"])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / PAGE).write_text(page, encoding="utf-8")
            (folder / "report.json").write_text(json.dumps(content), encoding="utf-8")
            exports.write_csvs(folder, runs)
        except OSError as error:
            raise unwritable_folder_error(folder, error) from None
    return {"report": str(folder / PAGE), **content}


def _default_folder(runs: Sequence[RunReport]) -> Path:
    """Return where to write the report if the user names no folder."""
    if len(runs) > 1:
        return Path("reports/comparison")
    folder = runs[0].folder
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # The run's folder is read-only.
        return Path("reports", f"{folder.resolve().name}-report")
    return folder


def _run_names(runs: Sequence[RunReport]) -> list[str]:
    """Name the runs by their models or, if those clash, by their folders' names or paths."""
    names = [Path(run.about.model).name for run in runs]
    if len(set(names)) < len(runs):
        names = [run.folder.absolute().name for run in runs]
    if len(set(names)) < len(runs):
        names = [str(run.folder) for run in runs]
    return names


def _render(
    runs: Sequence[RunReport],
    names: Sequence[str],
    cross_run: CrossRunComparison,
    paired: Sequence[Any],
) -> str:
    """Fill in page.html, and return the HTML."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("vlatune.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html").render(
        runs=runs,
        names=names,
        differences=protocol_differences(runs),
        comparison_panels=figures.comparison_panels(runs, names) if len(cross_run.rows) > 1 else (),
        paired=paired,
        standings=cross_run,
        columns=columns,
        format_interval=format_interval,
        panels_of=figures.run_panels,
        videos_of=_videos,
        max_heat_maps=MAX_HEAT_MAPS,
        zip=zip,
    )


def _videos(run: RunReport) -> Iterator[tuple[str, str | None]]:
    """Yield each video's file name and its content in base64, or None once the page is full."""
    total_bytes = 0
    for path in sorted((run.folder / VIDEO_FOLDER).glob("[!.]*.mp4")):
        total_bytes += path.stat().st_size
        if total_bytes <= MAX_VIDEO_BYTES:
            yield path.name, base64.b64encode(path.read_bytes()).decode()
        else:
            yield path.name, None
