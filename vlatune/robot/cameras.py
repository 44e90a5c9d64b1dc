"""Cameras, each read by a thread of its own so that its newest frame is always at hand."""

import contextlib
import threading
import time
from collections.abc import Iterator

import numpy as np

from vlatune.errors import InputError
from vlatune.plugins import require_package
from vlatune.robot.file import Camera
from vlatune.spec import Array

SECONDS_TO_OPEN = 15


class CameraReader:
    def __init__(self, name: str, camera: Camera) -> None:
        if camera.realsense:
            require_package("pyrealsense2", "A RealSense camera", "realsense")
        self.frame: Array = np.empty(0)  # uint8 RGB [H, W, 3]
        self._taken, self._fault, started = -np.inf, "it gave no frame", threading.Event()
        frames = _realsense(camera) if camera.realsense else _opencv(camera)

        def follow() -> None:
            try:
                for frame in frames:
                    if not np.array_equal(frame, self.frame):  # a live sensor has noise
                        self.frame, self._taken = frame, time.monotonic()
                        started.set()
            except Exception as error:  # the drivers' errors have no common base
                self._fault = str(error)
            started.set()

        threading.Thread(target=follow, daemon=True).start()
        if not started.wait(SECONDS_TO_OPEN) or not self.frame.size:
            raise InputError(f"Cannot read the camera {name!r}: {self._fault}. Check its source.")

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._taken


def _opencv(camera: Camera) -> Iterator[Array]:
    import cv2

    capture = cv2.VideoCapture(camera.opencv or 0)
    with contextlib.ExitStack() as stack:
        stack.callback(capture.release)
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, camera.size[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, camera.size[1])
        while (read := capture.read())[0]:
            yield cv2.cvtColor(read[1], cv2.COLOR_BGR2RGB)


def _realsense(camera: Camera) -> Iterator[Array]:
    import pyrealsense2 as rs

    pipeline, config = rs.pipeline(), rs.config()
    config.enable_device(camera.realsense)
    config.enable_stream(rs.stream.color, *camera.size, rs.format.rgb8, 30)
    pipeline.start(config)
    while True:
        yield np.array(pipeline.wait_for_frames().get_color_frame().get_data())
