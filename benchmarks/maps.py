"""A spaCy sentencizer mapped over a corpus by four workers: the forecast, the truth and the fixes.

    python benchmarks/maps.py [--rows 30000] [--rehearse SECONDS]

It needs datasets and spaCy. The corpus is synthetic, with words that follow Zipf's law. Each cell
runs in a fresh kernel, and its growth is that of all the processes, shared pages counted once.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernel import Kernel

MB = 10**6
DATA = """
import numpy as np
from datasets import Dataset, disable_progress_bars

disable_progress_bars()
ranks = np.random.default_rng(0).zipf(1.1, ({rows}, 3, 20)) % 10**9
sentence = lambda words: " ".join(f"w{{word:x}}" for word in words) + "."
texts = [" ".join(map(sentence, document)) for document in ranks.tolist()]
Dataset.from_dict({{"text": texts}}).save_to_disk("corpus")
"""
SETUP = """
import hashlib, datasets, memguard, spacy

datasets.disable_caching()
datasets.disable_progress_bars()
corpus = datasets.load_from_disk("corpus")
nlp = spacy.blank("en")
nlp.add_pipe("sentencizer")

def to_sentences(batch):
    return {"text": [sentence.text for doc in nlp.pipe(batch["text"]) for sentence in doc.sents]}
"""
CELL = "sentences = corpus.map(to_sentences, batched=True, batch_size=100, num_proc=4)"
DIGEST = "hashlib.sha1(repr(sentences.to_dict()).encode()).hexdigest()"


def forecast(folder: Path, rehearse: float, limit: str | None = None) -> dict:
    with Kernel(folder) as kernel:
        kernel.run(f"{SETUP}\n__import__('os').environ['MEMGUARD_REHEARSE'] = '{rehearse}'")
        return kernel.value(f"memguard.forecast({CELL!r}, limit={limit!r}).to_dict()")


def run(folder: Path, code: str) -> tuple[int, float, str]:
    """The growth, the seconds and a digest of the sentences."""
    with Kernel(folder) as kernel:
        kernel.run(SETUP)
        started = time.perf_counter()
        peak = kernel.peak(code, with_children=True)
        return peak, time.perf_counter() - started, kernel.value(DIGEST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=30_000, help="documents of 60 words")
    parser.add_argument("--rehearse", type=float, default=2, help="seconds for each rehearsal")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make = [sys.executable, "-c", DATA.format(rows=options.rows)]
        subprocess.run(make, cwd=folder, check=True)
        peak, seconds, digest = run(folder, CELL)
        said = forecast(folder, options.rehearse, f"+{peak // 2 // MB}MB")
        print("| Cell | Forecast MB | Growth MB | Share | Seconds | Output |")
        print("|---|---|---|---|---|---|")
        shown = f"{said['peak'] / MB:.0f} ({said['low'] / MB:.0f}-{said['high'] / MB:.0f})"
        print(f"| As written | {shown} | {peak / MB:.0f} | 1 | {seconds:.0f} | |", flush=True)
        for fix in said["fixes"]:
            fixed, seconds, theirs = run(folder, fix["code"])
            figures = f"{fix['peak'] / MB:.0f} | {fixed / MB:.0f} | {fixed / peak:.2f}"
            output = "identical" if theirs == digest else "different"
            print(f"| {fix['title']} | {figures} | {seconds:.0f} | {output} |", flush=True)


if __name__ == "__main__":
    main()
