"""One epoch of `cnn` on IDX files, by the recipe of `bench fit`, on any Python framework."""

import gzip
import time
from pathlib import Path
from typing import Any

import numpy as np
from networks import cnn
from peer import Array, Peer, Weights

BATCH = 128


def read_idx(folder: Path, kind: str, header_bytes: int) -> Array:
    path = min(folder.glob(f"train-{kind}*"))
    contents = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return np.frombuffer(contents, np.uint8, offset=header_bytes)


def whole_epoch(p: Peer, weights: Weights, folder: Path) -> dict[str, Any]:
    """The pictures are floats in memory before the clock starts, and the rate is constant."""
    images = read_idx(folder, "images", 16).reshape(-1, 28, 28, 1).astype(np.float32) / 255
    labels = read_idx(folder, "labels", 8).astype(np.int64)
    step = p.training(lambda w, x, y: p.cross_entropy(cnn(p, w, x, True), y), weights, "adam")
    order = np.random.default_rng(0).permutation(len(labels))
    start = time.perf_counter()
    losses = [
        float(step(p.array(images[rows]), p.array(labels[rows])))
        for rows in np.split(order, range(BATCH, len(order), BATCH))
    ]
    return {"wall_s": time.perf_counter() - start, "step_losses": losses}
