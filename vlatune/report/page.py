"""`vlatune report`: one offline page, with its CSV and JSON, from stored runs."""

import base64
import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from vlatune.commands.video import FOLDER as VIDEOS
from vlatune.errors import InputError
from vlatune.report import columns, exports, figures
from vlatune.report.findings import RunReport, protocol_differences
from vlatune.report.standings import CrossRunComparison, standings
from vlatune.runs.store import read_store

PAGE = "report.html"
MOST_RUNS = 16
MOST_HEAT_MAPS = 12
MOST_VIDEO_BYTES = 50 * 10**6  # in the page; the rest are named


def write_report(
    folders: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Into `out`, or the one run's folder, or reports/comparison. Gives what `--json` prints."""
    paths = list(dict.fromkeys(Path(folder).expanduser() for folder in folders))
    if not 1 <= len(paths) <= MOST_RUNS:
        raise InputError(f"A report takes from 1 to {MOST_RUNS} runs, not {len(paths)}.")
    with contextlib.ExitStack() as stack:
        runs = [RunReport(stack.enter_context(read_store(path))) for path in paths]
        folder = Path(out).expanduser() if out else _usual_folder(runs)
        names = _names(runs)
        ranking = standings(runs, names)
        content = {"verdict": ranking.verdict if len(runs) > 1 else None, **exports.as_json(runs)}
        page = _render(runs, names, ranking, content["paired"])
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / PAGE).write_text(page, encoding="utf-8")
            (folder / "report.json").write_text(json.dumps(content), encoding="utf-8")
            exports.write_csvs(folder, runs)
        except OSError as error:
            raise InputError(
                f"Cannot write the report into {folder}: {error.strerror}. Choose another --out."
            ) from None
    return {"report": str(folder / PAGE), **content}


def _usual_folder(runs: Sequence[RunReport]) -> Path:
    if len(runs) > 1:
        return Path("reports/comparison")
    folder = runs[0].folder
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # it is read-only
        return Path("reports", f"{folder.resolve().name}-report")
    return folder


def _names(runs: Sequence[RunReport]) -> list[str]:
    names = [Path(run.about.model).name for run in runs]
    if len(set(names)) < len(runs):
        names = [run.folder.absolute().name for run in runs]
    if len(set(names)) < len(runs):
        names = [str(run.folder) for run in runs]
    return names


def _render(
    runs: Sequence[RunReport],
    names: Sequence[str],
    ranking: CrossRunComparison,
    paired: Sequence[Any],
) -> str:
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
        comparison=figures.comparison_cards(runs, names) if len(ranking.rows) > 1 else (),
        paired=paired,
        standings=ranking,
        columns=columns,
        cards_of=figures.run_cards,
        videos_of=_videos,
        most_heat_maps=MOST_HEAT_MAPS,
        zip=zip,
    )


def _videos(run: RunReport) -> Iterator[tuple[str, str | None]]:
    """Each one's name, and its content in base 64 while there is room."""
    room = MOST_VIDEO_BYTES
    for path in sorted((run.folder / VIDEOS).glob("[!.]*.mp4")):
        room -= path.stat().st_size
        yield path.name, base64.b64encode(path.read_bytes()).decode() if room >= 0 else None
