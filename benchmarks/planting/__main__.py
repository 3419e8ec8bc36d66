"""How often `compare` finds a planted fault, and how often it accuses a sound op.

    python -m benchmarks.planting SEED [--each 10] [--only PATTERN] [--log FILE]

With --log, each answer is kept in that file, and a run that was stopped goes on from there.
"""

import argparse
import json
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.planting.trials import PAIRS, healthy, score, trial

_SCORES = ("culprit", "suspect", "missed", "accused")


def answers(seed, each, only, known):
    """For each pair, the answer with no fault, which has the number 0, and then those for its faults."""
    for index, (name, tool) in enumerate(PAIRS):
        for number in range(each + 1) if re.search(only, f"{name} {tool}") else ():
            if (seed, name, tool, number) in known:
                yield known[seed, name, tool, number]
                continue
            start = time.process_time()
            if number:
                kind, fault, result = trial(name, tool, np.random.default_rng([seed, index, number]))
                found = {"kind": kind, "fault": f"{sorted(fault.ops)}: {fault.what}", "score": score(fault, result)}
            else:
                result = healthy(name, tool)
                found = {"kind": "none", "fault": "none", "score": "agrees" if result.ok else "differs"}
                found["score"] = "accused" if result.culprit and tool != "quantized" else found["score"]
            answer = " ".join([result.summary, *(finding.message for finding in result.findings[:1])])
            seconds = round(time.process_time() - start, 1)
            yield {"id": [seed, name, tool, number], **found, "answer": answer, "seconds": seconds}


def print_table(title, groups):
    print(f"\n| {title} | Faults | Culprit | Among at most 5 suspects | Missed | Sound op accused |\n|---|{'--:|' * 5}")
    for label, counts in groups.items():
        print(f"| {label} | {counts.total()} | {' | '.join(str(counts[score]) for score in _SCORES)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("--each", type=int, default=10, help="faults for each pair of models")
    parser.add_argument("--only", default="", help="a regular expression for the pairs' models and tools")
    parser.add_argument("--log", type=Path)
    arguments = parser.parse_args()
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    known = {tuple(entry["id"]): entry for entry in map(json.loads, lines)}
    by_tool, by_kind, sound = {}, {}, Counter()
    for entry in answers(arguments.seed, arguments.each, arguments.only, known):
        if arguments.log and tuple(entry["id"]) not in known:
            with arguments.log.open("a") as log:
                print(json.dumps(entry), file=log)
        if entry["score"] in ("missed", "accused"):
            print(entry["id"], entry["score"], entry["fault"], f"\n    {entry['answer']}", flush=True)
        if entry["kind"] == "none":
            sound[entry["score"]] += 1
        else:
            by_tool.setdefault(entry["id"][2], Counter())[entry["score"]] += 1
            by_kind.setdefault(entry["kind"], Counter())[entry["score"]] += 1
    print_table("Tool", by_tool | {"all": sum(by_tool.values(), Counter())})
    print_table("Fault", by_kind)
    print(f"\nWith no fault: {dict(sound)}")


main()
