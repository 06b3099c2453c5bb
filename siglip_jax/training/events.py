"""TensorBoard's event files: TFRecords of `Event` messages.

They are encoded here because importing a library that writes them takes seconds wherever PyTorch is installed.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c
import numpy as np


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _with_checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _record(step: int, what: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + what  # wall_time, step.
    return _with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event)


def start(step: int) -> bytes:
    """The file's version; and a session's start, which makes TensorBoard forget what was logged from `step` on."""
    return _record(0, _nested(3, b"brain.Event:2")) + _record(step, _nested(7, b"\x08\x01"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):
        tagged = [_nested(1, tag.encode()) + b"\x15" + np.array(own, "<f4").tobytes() for tag, own in values.items()]
    return _record(step, _nested(5, b"".join(_nested(1, value) for value in tagged)))
