"""Prints the rows of one case."""

import os
from typing import Any

Row = dict[str, Any]
PEAK = "peak_resident_bytes"
FIRST_CALL = "first_call_s"


def name_of(row: Row) -> str:
    return f"{row['framework']} {row['mode']}"


def print_case(rows: list[Row]) -> None:
    field = "wall_s" if "wall_s" in rows[0] else "median_s"
    ours = [row for row in rows if row["framework"] == "tandem"]
    peers = [row for row in rows if row["framework"] != "tandem"]

    def ratios(row: Row, key: str) -> str:
        return "".join(f"{row[key] / own[key]:9.2f}x" for own in ours)

    # Links are not followed, since a download cache names their targets by hash.
    name = ascii(os.path.basename(os.path.abspath(rows[0]["workload"])))[1:-1]
    # A file does not say which axis is its batch.
    size = rows[0].get("input_shapes") or f"batch {rows[0]['batch']}"
    title = f"{name}, {rows[0]['task']}, {size}"
    title += ", bf16" if rows[0].get("dtype") == "bf16" else ""
    if "prompt_s" in rows[0]:
        title = f"{name}, {rows[0]['weights_dtype']}, one token"
    modes = "".join(f"{'/ ' + row['mode']:>10}" for row in ours)
    memory = f"{'peak MB':>10}{modes}" if PEAK in rows[0] else ""
    first = f"{'first call':>12}{modes}" if FIRST_CALL in rows[0] else ""
    prompt = f"prompt {rows[0].get('prompt_tokens')}"
    prompt = f"{prompt:>12}{modes}{'loss':>8}" if "prompt_s" in rows[0] else ""
    print(f"\n{title:44}{'seconds':>10}{modes}{memory}{first}{prompt}")
    for row in rows:
        line = f"  {name_of(row):22}{row['version']:20}{row[field]:10.3g}{ratios(row, field)}"
        if PEAK in row:
            line += f"{row[PEAK] / 1e6:10.0f}{ratios(row, PEAK)}"
        if FIRST_CALL in row:
            line += f"{row[FIRST_CALL]:12.3g}{ratios(row, FIRST_CALL)}"
        if "prompt_s" in row:
            line += f"{row['prompt_s']:12.3g}{ratios(row, 'prompt_s')}{row['prompt_loss']:8.4f}"
        if "input_shapes" in row and row in peers:
            line += f"  differs by {row['max_rel_error']:.1g}"
        if "late_loss" in row:
            line += f"  mean loss of the last 100 steps {row['late_loss']:.3f}"
        if "win_rate" in row:
            growth = (row["resident_bytes"][-1] - row["resident_bytes"][0]) / 1e6
            line += f"  wins {row['win_rate']:.1%}, {row['cpu_utilization']:.1f} cores"
            line += f", memory {growth:+.1f} MB"
        print(line)
    verdict = "no peer ran this case"
    if peers:
        best = min(peers, key=lambda row: row[field])
        verdict = f"{'fastest peer: ' + name_of(best):42}{best[field]:10.3g}{ratios(best, field)}"
    print(f"  {verdict}", flush=True)
