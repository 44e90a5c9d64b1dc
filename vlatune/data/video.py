"""Video files, through PyAV. Frames are uint8 RGB [H, W, 3]."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array

FRAMES_WORTH_A_SEEK = 30


def read_frames(path: Path, seconds: Iterable[float], rate_hz: float) -> Iterator[Array]:
    """The frame at each of the rising `seconds`."""
    import av

    slack, now = 0.5 / rate_hz, -np.inf
    try:
        with av.open(str(path)) as video:
            stream = video.streams.video[0]
            for second in seconds:
                if second - now > FRAMES_WORTH_A_SEEK / rate_hz:
                    video.seek(int(second / (stream.time_base or 1)), stream=stream)
                    decoded = video.decode(stream)
                frame = next((frame for frame in decoded if frame.time > second - slack), None)
                if frame is None or (now := frame.time) > second + slack:
                    raise InputError(f"{path} has no frame at {second:.2f} s. Copy it again.")
                yield frame.to_ndarray(format="rgb24")
    except av.FFmpegError as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from None


def write_video(path: Path, frames: Iterable[Array], rate_hz: float) -> None:
    """H.264 in MP4, which every browser plays. The file appears only when it is whole."""
    import av

    partial = path.with_suffix(".partial")
    try:
        with av.open(str(partial), "w", format="mp4", options={"movflags": "faststart"}) as video:
            stream = video.add_stream("h264", Fraction(rate_hz).limit_denominator(1000))
            for count, frame in enumerate(frames):
                even = np.pad(frame, [(0, length % 2) for length in (*frame.shape[:2], 0)], "edge")
                if not count:
                    stream.height, stream.width = even.shape[:2]
                video.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
            video.mux(stream.encode())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
