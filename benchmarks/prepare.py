"""Measures data preparation: time, peak memory and the cost of a training batch.

python benchmarks/prepare.py sudoku
python benchmarks/prepare.py text CORPUS [--tokenizer NAME] [--megabytes 50 500]
python benchmarks/prepare.py pairs CORPUS [--tokenizer NAME] [--megabytes 10 100]

A corpus is repeated to each size, and written as Parquet (text also as one .txt file).
Each repeat of a text has its words in a new order, or there would be nothing to hold out.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import operator
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from sflm_jax import data, tasks
from sflm_jax.inputs.sources import read_records
from sflm_jax.inputs.tokenizer import load_tokenizer
from sflm_jax.inputs.tokenizer_versions import Encoder

DOCUMENT_CHARACTERS = 5000  # Long texts are cut to about the length of a web page.


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # Of all this process's threads.


def timed(function: Callable[[], Any]) -> tuple[Cost, Any]:
    start, cpu_start = time.perf_counter(), time.process_time()
    result = function()
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start), result


def speed(megabytes: float, cost: Cost) -> str:
    cpu_seconds = 100 * cost.cpu_seconds / megabytes
    return f"{megabytes / cost.seconds:.0f} MB/s, {cpu_seconds:.2f} CPU s per 100 MB"


def measure(settings: tasks.Task) -> tuple[Cost, float, float]:
    """The cost of preparing, peak megabytes, and milliseconds for a batch of 64."""
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(1) as pool:
        settings = dataclasses.replace(settings, cache_dir=cache)
        job, peak = pool.submit(timed, lambda: data.prepare(settings)), 0
        while wait([job], timeout=0.02).not_done:
            peak = max(peak, psutil.Process().memory_info().rss)
        total, prepared = job.result()
        loading = timed(settings.codec)[0]  # Loading the tokenizer is no work.
        batches = data.train_batches(prepared, batch_size=64, seed=0, start=0)
        next(batches)
        return (
            Cost(*map(operator.sub, total, loading)),
            peak / 1e6,
            timed(lambda: sum(1 for _ in itertools.islice(batches, 1000)))[0].seconds,
        )


def report(label: str, settings: tasks.Task, megabytes: float | None = None) -> None:
    # A process of its own, so that its memory is that of preparing alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost, peak, batch = pool.submit(measure, settings).result()
    took = f"{cost.seconds:.1f} s" + (f", {speed(megabytes, cost)}" if megabytes else "")
    print(f"{label}: {took}, peak {peak:.0f} MB, {batch:.2f} ms a batch", flush=True)


def report_tokenizer(label: str, name: str, texts: list[str]) -> None:
    """A new tokenizer's speed on texts in memory."""
    encode = Encoder(json.loads(load_tokenizer(name).json))
    blocks = [texts[i : i + 2000] for i in range(0, len(texts), 2000)]
    cost, _ = timed(lambda: sum(len(encode(block)) for block in blocks))
    print(f"encode_batch {label}: {speed(sum(map(len, texts)) / 1e6, cost)}")


def shuffled(texts: list[str], repeats: int) -> list[str]:
    rng, words = np.random.default_rng(0), [np.array(text.split(" "), object) for text in texts]
    return [" ".join(rng.permutation(each).tolist()) for _ in range(repeats) for each in words]


def corpus(task: Any, path: str, tokenizer: str, sizes: list[int]) -> None:
    if task == "text":
        columns, length = ["text"], 1024
        rows: list[tuple[str, ...]] = [
            (text[i : i + DOCUMENT_CHARACTERS],)
            for (text,) in read_records(path, columns)
            for i in range(0, len(text), DOCUMENT_CHARACTERS)
        ]
    else:
        columns, length = ["question", "answer"], 512
        rows = list(read_records(path, columns))
    texts = [text for row in rows for text in row]
    once = sum(map(len, texts)) / 1e6
    for size in sizes:
        repeats = max(round(size / once), 1)
        many = shuffled(texts, repeats) if task == "text" else texts * repeats
        table = pa.table([many[i :: len(columns)] for i in range(len(columns))], columns)
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, "corpus.parquet")]
            pq.write_table(table, files[0], use_dictionary=False)
            if task == "text":
                files.append(Path(folder, "corpus.txt"))
                with files[1].open("w", encoding="utf-8") as file:
                    file.writelines(many)
            for name in files:
                settings = data.DataSettings(
                    task=task, path=str(name), tokenizer=tokenizer, length=length
                )
                report(f"{once * repeats:.0f} MB of {name.suffix}", settings, once * repeats)
    report_tokenizer("alone", tokenizer, many)
    report_tokenizer("alone, on text that is not repeated", tokenizer, texts)


def sudoku() -> None:
    small = tasks.Sudoku(size=6, clues=18, train_puzzles=38_000, in_place=True)
    for label, chosen in [("50,000 9x9", tasks.Sudoku()), ("40,000 6x6", small)]:
        report(label, chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", choices=["sudoku", "text", "pairs"])
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[50, 500])
    args = parser.parse_args()
    if args.task == "sudoku":
        sudoku()
    else:
        corpus(
            args.task, args.corpus or parser.error("name a corpus"), args.tokenizer, args.megabytes
        )
