"""Reads what the real wandb client wrote: records in LevelDB's log format."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, WHOLE, LAST = 32768, 7, 1, 4


def records(folder):
    [file] = folder.glob("*.wandb")
    data, at, pending = file.read_bytes(), HEADER, b""
    while True:
        at += -at % BLOCK if -at % BLOCK < HEADER else 0
        if at + HEADER > len(data):
            return
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + HEADER : at + HEADER + size], at + HEADER + size
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def history(folder):
    rows = (each.history.item for each in records(folder) if each.HasField("history"))
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]
