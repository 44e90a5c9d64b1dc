"""Reads and writes video files with PyAV. Frames are uint8 RGB arrays [height, width, 3]."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError

MAX_FRAMES_TO_DECODE_PAST = 30  # a longer gap is crossed by seeking, not by decoding every frame


def read_frames(path: Path, timestamps: Iterable[float], rate_hz: float) -> Iterator[Array]:
    """Yield the frame at each of the increasing `timestamps`, which are in seconds."""
    import av

    tolerance = 0.5 / rate_hz  # half a frame
    position = -np.inf  # the time of the last frame read; this start forces a first seek
    try:
        with av.open(str(path)) as video:
            stream = video.streams.video[0]
            for timestamp in timestamps:
                if timestamp - position > MAX_FRAMES_TO_DECODE_PAST / rate_hz:
                    video.seek(int(timestamp / (stream.time_base or 1)), stream=stream)
                    decoded = video.decode(stream)
                late_enough = (frame for frame in decoded if frame.time > timestamp - tolerance)
                frame = next(late_enough, None)
                if frame is None or frame.time > timestamp + tolerance:
                    raise InputError(
                        f"{path} has no frame at {timestamp:.2f} s. Copy or download it again."
                    )
                position = frame.time
                yield frame.to_ndarray(format="rgb24")
    except av.FFmpegError as error:
        raise InputError(f"Cannot read the video {path}: {error.strerror}.") from None


def write_video(path: Path, frames: Iterable[Array], rate_hz: float) -> None:
    """Write H.264 in MP4, which every browser plays. The file appears only once it is complete."""
    import av

    partial_file = path.with_suffix(".partial")
    options = {"movflags": "faststart"}  # lets a browser play the file before it has all of it
    try:
        with av.open(str(partial_file), "w", format="mp4", options=options) as video:
            stream = video.add_stream("h264", Fraction(rate_hz).limit_denominator(1000))
            for index, frame in enumerate(frames):
                padded = _pad_to_even_size(frame)
                if index == 0:
                    stream.height, stream.width = padded.shape[:2]
                video.mux(stream.encode(av.VideoFrame.from_ndarray(padded, "rgb24")))
            video.mux(stream.encode())  # flush the encoder
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)


def _pad_to_even_size(frame: Array) -> Array:
    """Repeat the last row or column where needed, since H.264 needs an even height and width."""
    height, width = frame.shape[:2]
    return np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
