#!/usr/bin/env python3
"""Runs testimpact at each commit of a range, and reports what it selected and what that cost.

The checkout has to be clean, and is left where it was. Its records are removed first.
"""
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from common import TESTIMPACT, call, failures, must, parser, select


def cause(test: dict[str, Any]) -> str:
    """The first reason is the one nearest to the project's own sources."""
    reason = test["reasons"][0]
    if reason["kind"] != "method":
        return str(reason["kind"])
    return "a method of the project" if re.match(r"[^</~]", reason.get("path") or "") else "other methods"


def ask_peer(checkout: Path, flags: list[str], is_first: bool) -> dict[str, float]:
    """Lets cargo-affected run what it selects, and then record again. If it selects nothing, its records still hold."""
    row: dict[str, float] = {}
    if not is_first:
        ran = call(["cargo", "affected", "run", "--", "--no-fail-fast", *flags], checkout)
        row = {"peer selected": sum(map(int, re.findall(r"(\d+) tests? run", ran.out + ran.err))), "peer seconds": ran.seconds}
    if is_first or row["peer selected"]:
        recorded = call(["cargo", "affected", "collect", "--", "--no-fail-fast", *flags], checkout)
        if is_first and recorded.code != 0:
            raise SystemExit(f"cargo-affected cannot record:\n{recorded.err[-2000:]}")
        row["peer recording seconds"] = recorded.seconds
    return row


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("range", help="such as HEAD~50..HEAD; the records are first made at its start")
    arguments.add_argument("--verify", action="store_true", help="also run the skipped tests, without testimpact")
    arguments.add_argument("--peer", action="store_true", help="also ask cargo-affected, which records again whenever it has selected something")
    options, flags = arguments.parse_known_args()
    checkout = options.checkout
    home = must(["git", "rev-parse", "--abbrev-ref", "HEAD"], checkout).out.strip().replace("HEAD", "") or must(["git", "rev-parse", "HEAD"], checkout).out.strip()
    commits = must(["git", "rev-list", "--first-parent", "--reverse", options.range], checkout).out.split()
    totals: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    shutil.rmtree(checkout / ".testimpact", ignore_errors=True)
    try:
        for index, commit in enumerate([f"{commits[0]}~", *commits]):
            must(["git", "checkout", "-q", commit], checkout)
            # We go first, so that the build is in our time. The peer's `run` then finds it done.
            done = call([TESTIMPACT, "run", "--json", *flags], checkout)
            events = [json.loads(line) for line in done.out.splitlines()]
            finished = [event for event in events if event["event"] == "test_finished"]
            row = ask_peer(checkout, flags, index == 0) if options.peer else {}
            if index == 0 or done.code == 3:
                print(commit[:9], "the start" if index == 0 else "does not build", flush=True)
                continue
            tests, doctests = ([test for test in finished if (test["kind"] == "doctest") == wanted] for wanted in (False, True))
            row |= {"tests": events[0]["total"], "selected": len(tests), "failed": events[-1]["failed"],
                    "test seconds": sum(it["seconds"] for it in tests), "doctest seconds": sum(it["seconds"] for it in doctests),
                    "build seconds": done.seconds - events[-1]["seconds"], "total seconds": done.seconds}
            if options.verify:
                ran = {test["id"] for test in finished}
                skipped = [test for test in (select(checkout, ["--all", *flags]) or {})["tests"] if test["id"] not in ran]
                row["missed"] = len(failures(checkout, flags, skipped, 600))
            causes.update(map(cause, tests))
            totals.update(row)
            print(commit[:9], ", ".join(f"{name} {value:.4g}" for name, value in row.items()), flush=True)
    finally:
        must(["git", "checkout", "-q", home], checkout)
    print(f"{checkout.name} in all:", ", ".join(f"{name} {value:.5g}" for name, value in totals.items()))
    print("selected for:", ", ".join(f"{name} {count}" for name, count in causes.most_common()))
    return 1 if totals["missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
