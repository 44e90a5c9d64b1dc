"""Read cameras in background threads, so that the newest image is always available at once."""

import math
import threading
import time
from collections.abc import Iterator

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.plugins import require_package
from vlatune.robot.file import Camera

OPEN_TIMEOUT_S = 15
REALSENSE_FPS = 30


class CameraReader:
    """Keeps one camera's newest image in `frame`. The constructor waits for the first image."""

    def __init__(self, name: str, camera: Camera) -> None:
        if camera.realsense:
            require_package("pyrealsense2", "A RealSense camera", "realsense")
        self.frame: Array = np.empty(0)  # uint8 RGB [H, W, 3]
        self._frame_at = -math.inf
        self._failure = "it gave no frame"
        self._started = threading.Event()  # set by the first image, or by a failure
        frames = _realsense_frames(camera) if camera.realsense else _opencv_frames(camera)
        threading.Thread(target=self._keep_newest, args=(frames,), daemon=True).start()
        if not self._started.wait(OPEN_TIMEOUT_S) or not self.frame.size:
            raise InputError(f"Cannot read the camera {name!r}: {self._failure}. Check its source.")

    @property
    def age_s(self) -> float:
        """The seconds since the image last changed."""
        return time.monotonic() - self._frame_at

    def _keep_newest(self, frames: Iterator[Array]) -> None:
        try:
            for frame in frames:
                # A live sensor has noise, so an identical image means that the camera has frozen.
                if not np.array_equal(frame, self.frame):
                    self.frame = frame
                    self._frame_at = time.monotonic()
                    self._started.set()
        except Exception as error:  # camera libraries' errors have no common base class
            self._failure = str(error)
        self._started.set()


def _opencv_frames(camera: Camera) -> Iterator[Array]:
    """Yield RGB images [H, W, 3] from OpenCV until the stream ends."""
    import cv2

    width, height = camera.size
    capture = cv2.VideoCapture(camera.opencv or 0)
    try:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        while True:
            has_frame, frame = capture.read()
            if not has_frame:
                return
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
    finally:
        capture.release()


def _realsense_frames(camera: Camera) -> Iterator[Array]:
    """Yield RGB images [H, W, 3] from a RealSense camera."""
    import pyrealsense2 as rs

    width, height = camera.size
    pipeline = rs.pipeline()
    config = rs.config()
    config.enable_device(camera.realsense)
    config.enable_stream(rs.stream.color, width, height, rs.format.rgb8, REALSENSE_FPS)
    pipeline.start(config)
    while True:
        yield np.array(pipeline.wait_for_frames().get_color_frame().get_data())
