"""`vlatune video`."""

import json
from typing import Annotated

import typer

from vlatune.cli.console import command
from vlatune.cli.options import KNOBS, Json, drop_unset, takes


@takes(
    "tasks",
    "workers",
    **{knob: ("LIST", f"Only cells with this {knob}.") for knob in KNOBS},
    episodes=("LIST", "Only the episodes with these indices."),
    outcome=("NAME", "failed, solved or any. Default: failed, or any with --episodes."),
    limit=("COUNT", "The most videos to make. Default: 8."),
    camera=("LIST", "The environment's cameras, side by side. Default: its first."),
)
def video(
    run: Annotated[str, typer.Argument(help="A run's folder.", show_default=False)],
    as_json: Json = False,
    **given: str | None,
) -> None:
    """Film episodes of a stored run, by replaying their actions."""
    with command("Finished videos are kept.") as output:
        from vlatune.api import refresh_report
        from vlatune.commands.video import VideoOptions, make_videos
        from vlatune.report.progress import counting_bar

        options = VideoOptions.parse({"run": run, **drop_unset(given)})
        with counting_bar("videos") as progress:
            paths = make_videos(options, progress)
        refresh_report(paths[0].parent.parent)
        files = list(map(str, paths))
        print(json.dumps({"videos": files}) if as_json else "\n".join(files), file=output)
