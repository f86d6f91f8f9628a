import json
import os

import psutil

from moeray.workers.stored import Stored, tensors_in


def test_a_file_that_is_larger_than_memory_opens(tmp_path):
    size, path = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total), tmp_path / "model.safetensors"
    header = json.dumps({"table": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    start = path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, start + size)  # a hole, which takes no room
    try:
        assert tensors_in(path) == {"table": Stored(path, start, (size,), "U8")}
    finally:
        path.unlink()
