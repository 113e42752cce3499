"""Time and memory to sample 1,024 tokens from a large corpus, in each format.

python analyses/reading.py --megabytes 1000
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

FORMATS = ("txt", "jsonl", "parquet", "txt.zst", "jsonl.zst", "jsonl.gz", "json", "csv", "folder")
SAMPLE = Path(__file__).parents[1] / "headscope" / "data" / "sample.txt"


def documents(megabytes: int) -> Iterator[str]:
    text, rng = SAMPLE.read_text("utf-8"), random.Random(0)
    for _ in range(megabytes * 250):
        start = rng.randrange(len(text) - 4000)
        yield text[start : start + 4000]


def write(path: Path, megabytes: int) -> None:
    import gzip
    import io

    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = documents(megabytes)
    if path.suffix == ".folder":
        path.mkdir()
        for number in range(megabytes):
            (path / f"{number:05}.txt").write_text("\n\n".join(islice(texts, 250)), "utf-8")
        return
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            while group := list(islice(texts, 10_000)):
                writer.write_table(pa.table({"text": group}))
        return
    packed = gzip.open(path, "wb", 1) if path.suffix == ".gz" else pa.output_stream(str(path))  # noqa: SIM115
    with io.TextIOWrapper(packed, "utf-8", newline="") as stream:
        if ".txt" in path.suffixes:
            stream.writelines(text + "\n\n" for text in texts)
        elif path.suffix == ".csv":
            csv.writer(stream).writerows([text] for part in (["text"], texts) for text in part)
        elif path.suffix == ".json":
            stream.write("[")
            stream.writelines(json.dumps({"text": text}) + "," for text in texts)
            stream.write('{"text": ""}]')
        else:
            stream.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def read(path: Path, tokenizer: str) -> tuple[float, float]:
    """Seconds, and the megabytes by which the process's peak grew."""
    from transformers import AutoTokenizer

    from headscope.data.sources import AsText, to_examples
    from headscope.data.tokenizer import Tokenizer

    def peak() -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

    backend: Any = AutoTokenizer.from_pretrained(tokenizer)
    wrapped = Tokenizer(backend, len(backend), 1024, backend.bos_token_id)
    before, start = peak(), time.perf_counter()
    to_examples(AsText(path), wrapped, tokens=1024).record()
    return time.perf_counter() - start, peak() - before


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--megabytes", type=int, default=1000, help="of text")
    options.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    options.add_argument("--tokenizer", default="gpt2")
    arguments = options.parse_args()
    print("| format | seconds | further MB |\n| --- | --- | --- |")
    for kind in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"corpus.{kind}")
            in_a_new_process(write, path, arguments.megabytes)
            seconds, megabytes = in_a_new_process(read, path, arguments.tokenizer)
        print(f"| {kind} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
