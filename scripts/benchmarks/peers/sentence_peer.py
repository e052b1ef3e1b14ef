"""The peer for embedding. It sorts the texts by length itself, and loading is not timed."""

import argparse
import json
import pathlib
import time

import sentence_transformers
from common import report

parser = argparse.ArgumentParser()
for name in ("model", "file", "dtype"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--batch_size", type=int, required=True)
args = parser.parse_args()
model = sentence_transformers.SentenceTransformer(args.model, model_kwargs={"dtype": args.dtype})
texts = [json.loads(line)["text"] for line in pathlib.Path(args.file).read_bytes().splitlines()]
start = time.perf_counter()
model.encode(texts, batch_size=args.batch_size)
report(len(texts) / (time.perf_counter() - start))
