"""Compares decoding on a Hugging Face folder: a prompt, each further token, and peak memory."""

import json
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

from cases import LANGUAGE_FRAMEWORKS
from comparison import Comparison, finish_turn
from processes import HERE, Worker, output_of, peak_of, start
from table import PEAK, Row, name_of

PROSE = (HERE / "prose.txt").read_text()
PROMPT_TOKENS, NEW_TOKENS = 128, 32
# Of the prompt's loss. Peers round their caches or activations to 16 bits, and choose other codes.
TOLERANCES = {"f32": 0.01, "f16": 0.02, "bf16": 0.05, "q8": 0.05, "q4": 0.3}
TIMES = {"token_s": "samples_s", "prompt_s": "prompt_samples_s"}


def prompt_for(folder: str) -> str:
    """The start of the prose: 128 tokens, or half of a shorter context."""
    from tokenizers import Tokenizer  # Only a comparison of language models needs it.

    config = json.loads(Path(folder, "config.json").read_text("utf-8-sig"))
    context = config.get("max_position_embeddings") or config.get("n_positions") or 1024
    tokenizer = Tokenizer.from_str(Path(folder, "tokenizer.json").read_text("utf-8-sig"))
    tokenizer.enable_truncation(min(PROMPT_TOKENS, context // 2))
    return PROSE[: max(end for _, end in tokenizer.encode(PROSE).offsets)]


def peer_command(framework: str, folder: str, kind: str, threads: int, scratch: Path) -> list[str]:
    model = folder
    if framework == "llama_cpp":
        model = str(scratch / "model.gguf")
        output_of(sys.executable, HERE / "gguf_file.py", folder, kind, model)
    return [sys.executable, str(HERE / "language_worker.py"), framework, model, kind, str(threads)]


def start_on(command: list[str], case: Row) -> Worker:
    worker = start(command)
    print(json.dumps(case), file=worker.stdin, flush=True)
    return worker


def ask(worker: Worker, row: Row, request: str) -> Row:
    print(request, file=worker.stdin, flush=True)
    reply: Row = finish_turn(worker, row)
    return reply


def add_turn(row: Row, turn: Row) -> None:
    for field, samples in TIMES.items():
        row.setdefault(samples, []).append(turn[field])
        row[field] = statistics.median(row[samples])
    row["median_s"] = row["token_s"]
    row[PEAK] = max(row.get(PEAK, 0), turn[PEAK])


def language_rows(comparison: Comparison, folder: str) -> list[Row]:
    options = comparison.options
    kind = options.weights_dtype
    generate = ["generate", folder, "--weights-dtype", kind]
    comparison.bench(*generate, "--prompt", "a", "--tokens", 0)  # It refuses a bad folder best.
    generate += ["--prompt", prompt_for(folder)]
    ours = comparison.bench(*generate, "--tokens", 0, "--score")
    generate += ["--tokens", min(NEW_TOKENS, len(ours[0]["prompt_ids"]))]
    [case] = comparison.bench(*generate, mode=ours[0]["mode"])
    shared = {key: case[key] for key in ("workload", "task", "weights_dtype", "device", "threads")}
    shared |= {"batch": 1, "prompt_tokens": len(case["prompt_ids"])}
    kept = ("framework", "mode", "version", "prompt_loss")
    rows = [shared | {key: row[key] for key in kept} for row in ours]
    with ExitStack() as stack:
        workers = []
        for name, (_, [mode]) in LANGUAGE_FRAMEWORKS.items():
            if not {name, f"{name}-{mode}"} & set(options.peers):
                continue
            if name == "transformers" and kind in ("q8", "q4"):
                print(f"leaving out {name} {mode}: it has no {kind}", file=sys.stderr)
                continue
            row = shared | {"framework": name, "mode": mode}
            command = peer_command(name, folder, kind, options.threads, comparison.scratch)
            # In a process of its own, whose logits then count for no peak.
            with start_on(command, case) as scorer:
                row |= ask(scorer, row, "score")
            if not abs(row["prompt_loss"] - ours[0]["prompt_loss"]) <= TOLERANCES[kind]:
                sys.exit(
                    f"{name_of(row)} has a loss of {row['prompt_loss']:.4f} on the prompt,"
                    f" and Tandem {ours[0]['prompt_loss']:.4f}"
                )
            worker = stack.enter_context(start_on(command, case))
            row["same_tokens"] = ask(worker, row, "time")["same_tokens"]
            workers.append((row, worker))
        for _ in range(options.rounds):
            for row in rows:
                add_turn(row, comparison.bench(*generate, mode=row["mode"])[0])
            for row, worker in workers:
                add_turn(row, ask(worker, row, "time") | {PEAK: peak_of(worker)})
    return rows + [row for row, _ in workers]
