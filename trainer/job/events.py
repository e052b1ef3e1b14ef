"""A TensorBoard event file. tensorboardX's own writer has a thread that a full disk would kill,
after which the next summary would wait for ever; so only its messages are used."""

import struct
import textwrap
import time
import uuid
from collections.abc import Mapping
from typing import Any

from etils import epath
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from ..core import files

_MOST_BYTES_REWRITTEN = 2**20


class Events:
    """Appends summaries to an event file."""

    def __init__(self, folder: epath.Path, first_step: int | None) -> None:
        """TensorBoard forgets what earlier writers said from `first_step` on."""
        self._folder = folder
        self._start_file()
        if first_step is not None:
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        found = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=found))

    def text(self, tag: str, text: str, step: int) -> None:
        # Indented, it is a code block, which TensorBoard does not read as Markdown.
        block = textwrap.indent(text, "    ", lambda _: True)
        self._write(step=step, summary=summary.text(tag, block))

    def image(self, tag: str, pixels: Any, step: int) -> None:
        self._write(step=step, summary=summary.image(tag, pixels, dataformats="HWC"))

    def _start_file(self) -> None:
        self._path = self._folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        self._content = b""
        files.make_folder(self._folder)
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(event)), event)
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        if not files.is_remote(self._path):
            with self._path.open("ab") as file:
                file.write(record)
            return
        self._content += record  # A bucket cannot append.
        self._path.write_bytes(self._content)
        if len(self._content) > _MOST_BYTES_REWRITTEN:
            self._start_file()
