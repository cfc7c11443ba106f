"""The cache's and the graph's quality and speed.

Run: python -m benchmarks.memory {pairs,retrieval,fill,scale} DATA DIRECTORY [--servers]

DATA holds the evaluation sets. DIRECTORY keeps vectors and stores between runs: `scale` times what `fill` has stored
there in the last day. With --servers, the stores are Valkey, a Chroma server and Neo4j.
"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

import uvloop

from benchmarks.memory.pairs import measure_pairs
from benchmarks.memory.retrieval import measure_retrieval
from benchmarks.memory.scale import measure_scale
from benchmarks.memory.stores import FileCachedEmbedder, fill_stores, start_real_servers
from moebus.telemetry.logging import configure_logs
from tests.support.scripted import MockModelServer


async def main(arguments, upstream):
    data, directory = arguments.data, arguments.directory
    directory.mkdir(parents=True, exist_ok=True)
    vectors_file = directory / ("pairs.npz" if arguments.case == "pairs" else "vectors.npz")
    embedder = FileCachedEmbedder(vectors_file)
    if arguments.case == "pairs":
        with tempfile.TemporaryDirectory() as temp_directory:
            return await measure_pairs(data, Path(temp_directory), embedder, arguments.split, upstream)
    stores = directory / ("small" if arguments.case == "retrieval" else "large")
    data_dir = stores / ("servers" if arguments.servers else "data")
    with start_real_servers(data_dir) if arguments.servers else nullcontext() as servers:
        if arguments.case == "fill":
            return await fill_stores(data_dir, data, vectors_file, servers=servers)
        return await (measure_retrieval if arguments.case == "retrieval" else measure_scale)(
            data, data_dir, embedder, servers
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["pairs", "retrieval", "fill", "scale"])
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--servers", action="store_true")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    configure_logs("error")
    with MockModelServer(record_requests=False) as scripted:
        uvloop.run(main(parser.parse_args(), scripted))
