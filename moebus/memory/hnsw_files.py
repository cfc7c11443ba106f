"""Chroma writes the unused slots of a new HNSW index from uninitialised memory, which can hold any request's text."""

import struct
from pathlib import Path

# header.bin begins with the format version, an offset, the capacity, the element count and the element size.
HEADER = struct.Struct("<iQQQQ")
LENGTH_BYTES = 4  # of each element in length.bin


def zero_unused_slots(chroma_directory: Path) -> None:
    """Overwrite what follows the last element in each index's files. Chroma must not be writing meanwhile."""
    for header_path in chroma_directory.glob("*/header.bin"):
        header = header_path.read_bytes()
        if len(header) < HEADER.size:  # a process was killed while it created the index
            continue
        version, _, _, element_count, element_size = HEADER.unpack_from(header)
        for name, size in (("data_level0.bin", element_size), ("length.bin", LENGTH_BYTES)) if version == 1 else ():
            if (path := header_path.with_name(name)).exists():
                _zero_file_tail(path, element_count * size)


def _zero_file_tail(path: Path, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        if (unused := file.read()) != bytes(len(unused)):
            file.seek(offset)
            file.write(bytes(len(unused)))
