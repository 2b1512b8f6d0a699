#!/usr/bin/env python3
"""Runs testimpact at each commit of a range, and reports what it selected and what that cost.

The checkout has to be clean, and is left where it was.
"""
import json
import re
import sys
from collections import Counter

from common import TESTIMPACT, call, failures, must, parser, select


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("range", help="such as HEAD~50..HEAD; the records are first made at its start")
    arguments.add_argument("--verify", action="store_true", help="also run the skipped tests, without testimpact")
    arguments.add_argument("--peer", action="store_true", help="also ask cargo-affected, which records again at every commit")
    options, flags = arguments.parse_known_args()
    checkout = options.checkout
    home = must(["git", "rev-parse", "--abbrev-ref", "HEAD"], checkout).out.strip().replace("HEAD", "") or must(["git", "rev-parse", "HEAD"], checkout).out.strip()
    commits = must(["git", "rev-list", "--first-parent", "--reverse", options.range], checkout).out.split()
    totals: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    try:
        for index, commit in enumerate([f"{commits[0]}~", *commits]):
            must(["git", "checkout", "-q", commit], checkout)
            row: dict[str, float] = {}
            if options.peer and index > 0:
                said = call(["cargo", "affected", "run", "--", *flags], checkout)
                row["peer"] = sum(int(count) for count in re.findall(r"(\d+) tests? run", said.out + said.err))
            done = call([TESTIMPACT, "run", "--json", *flags], checkout)
            events = [json.loads(line) for line in done.out.splitlines()]
            finished = [event for event in events if event["event"] == "test_finished"]
            if options.peer:
                call(["cargo", "affected", "collect", "--", *flags], checkout)
            if index == 0 or done.code == 3:
                continue
            doctests = [test for test in finished if test["kind"] == "doctest"]
            row |= {"tests": events[0]["total"], "selected": len(finished) - len(doctests), "test seconds": sum(it["seconds"] for it in finished),
                    "doctest seconds": sum(it["seconds"] for it in doctests), "build seconds": done.seconds - events[-1]["seconds"], "total seconds": done.seconds}
            if options.verify:
                ran = {test["id"] for test in finished}
                skipped = [test for test in (select(checkout, ["--all", *flags]) or {})["tests"] if test["id"] not in ran]
                row["missed"] = len(failures(checkout, flags, skipped, 600))
            causes.update(test["reasons"][0]["name"] for test in finished if test["kind"] != "doctest")
            totals.update(row)
            print(commit[:9], ", ".join(f"{name} {value:.4g}" for name, value in row.items()), flush=True)
    finally:
        must(["git", "checkout", "-q", home], checkout)
    print(f"{checkout.name} in all:", ", ".join(f"{name} {value:.5g}" for name, value in totals.items()))
    print("commonest first reasons:", *(f"\n{count:7} {name[:110]}" for name, count in causes.most_common(10)))
    return 1 if totals["missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
