"""Recognizes and decodes camera frames that are stored as JPEG or PNG."""

import numpy as np

from vlatune.arrays import Array

SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")  # the first bytes of a JPEG file and of a PNG file


def decode_image(encoded: bytes | None) -> Array:
    """Return a JPEG or PNG image as uint8 RGB [height, width, 3], or else raise a ValueError."""
    import cv2

    bgr = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR) if encoded else None
    if bgr is None:
        raise ValueError("a frame is empty, or is not a complete JPEG or PNG image.")
    return np.asarray(bgr)[..., ::-1]
