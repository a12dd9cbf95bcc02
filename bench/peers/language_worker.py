"""Usage: language_worker.py FRAMEWORK MODEL TYPE THREADS. One framework on one language model.

It reads a row of `bench generate` as a line of JSON. Then it answers each line with one of JSON:
"score" with the prompt's loss, and "time" with the times of the prompt and of the row's tokens.
"""

import importlib
import json
import os
import statistics
import sys
import time
from functools import partial

import numpy as np
from peer import LanguagePeer

CLASSES = {"llama_cpp": "LlamaCpp", "transformers": "Transformers"}


def loss_of(peer: LanguagePeer, ids: list[int]) -> float:
    peer.clear()
    rows = zip(peer.read(ids[:-1], len(ids) - 1), ids[1:], strict=True)
    return float(np.mean([np.logaddexp.reduce(row.astype(float)) - row[id] for row, id in rows]))


def times_of(peer: LanguagePeer, prompt: list[int], tokens: list[int]) -> dict[str, float]:
    """As `bench generate` takes them. It is fed Tandem's tokens, but also picks its own."""

    def timed(ids: list[int]) -> tuple[float, int]:
        start = time.perf_counter()
        choice = int(peer.read(ids).argmax())
        return time.perf_counter() - start, choice

    prompts = []
    for _ in range(4):
        peer.clear()
        prompts.append(timed(prompt))
    steps = [timed([token]) for token in tokens]
    choices = [choice for _, choice in prompts[-1:] + steps[:-1]]
    return {
        "prompt_s": statistics.median(seconds for seconds, _ in prompts[1:]),
        "token_s": statistics.median(seconds for seconds, _ in steps),
        "same_tokens": float(np.mean(np.equal(choices, tokens))),
    }


def main() -> None:
    framework, path, kind, threads = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a framework prints goes to stderr.
    reply = partial(print, file=replies, flush=True)
    row = json.loads(input())
    prompt, tokens = row["prompt_ids"], row["token_ids"]
    make = getattr(importlib.import_module(f"{framework}_peer"), CLASSES[framework])
    peer = make(path, kind, int(threads), len(prompt) + len(tokens))
    for line in sys.stdin:
        if line.strip() == "score":
            reply(json.dumps({"version": peer.version, "prompt_loss": loss_of(peer, prompt)}))
        else:
            reply(json.dumps(times_of(peer, prompt, tokens)))


if __name__ == "__main__":
    main()
