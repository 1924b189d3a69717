"""Find what a run's earlier offline starts have logged, since `wandb sync` appends every start to the one before."""

import struct
from collections.abc import Iterator
from pathlib import Path

lazy from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

from sd3_extras.tracking.history import STEP

# A .wandb file is in LevelDB's log format: blocks of fragments, each with a checksum, a length and a kind.
FILE_HEADER = b":W&B\xe1\xbe\x00"
BLOCK_SIZE = 32768
FRAGMENT_HEADER = struct.Struct("<IHB")
ENDS_A_RECORD = (1, 4)


def whole_records(log: bytes) -> Iterator[bytes]:
    """A kill may have cut the last one short."""
    position = len(FILE_HEADER)
    record = b""
    while log.startswith(FILE_HEADER) and position + FRAGMENT_HEADER.size <= len(log):
        _, length, kind = FRAGMENT_HEADER.unpack_from(log, position)
        start = position + FRAGMENT_HEADER.size
        position = start + length
        record += log[start:position]
        if kind in ENDS_A_RECORD and position <= len(log):
            yield record
            record = b""
        padding = -position % BLOCK_SIZE
        if padding < FRAGMENT_HEADER.size:
            position += padding


def last_logged_step(wandb_dir: Path, project: str, run_id: str) -> int:
    """-1 if there is none."""
    last = -1
    for path in wandb_dir.glob(f"offline-run-*/run-{run_id}.wandb"):
        for record in map(Record.FromString, whole_records(path.read_bytes())):
            if record.HasField("run") and record.run.project != project:
                break
            for item in record.history.item:
                if STEP in [item.key, *item.nested_key]:
                    last = max(last, int(item.value_json))
    return last
