#!/usr/bin/env python3
"""Edits a checkout in many ways, and checks that no test which testimpact would skip really fails.

The edits are cargo-mutants' and others that it does not make. Tests are run by their own programs or by CTest, never by
testimpact. The checkout has to be a clean git work tree; a CMake one has to be configured in `build`.
Exits with 1 if a failing test was missed.
"""
import json
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from common import TESTIMPACT, call, clock_builds, failures, is_cargo, must, parser, select

BUILD_SECONDS = 30
SOURCES = (".rs", ".c", ".cc", ".cpp", ".h", ".hpp")
NOT_DATA = (".md", ".toml", ".lock", ".yml", ".yaml", ".cmake", ".in", ".sh", ".py", ".rb", ".bazel")
OPERATORS = {"==": "!=", "!=": "==", "<=": "<", ">=": ">", "<": "<=", ">": ">=", "+": "-", "-": "+", "&&": "||", "||": "&&"}
WIDTHS = {"u8": "u16", "u16": "u8", "u32": "u16", "u64": "u32", "i32": "i16", "i64": "i32", "usize": "u8", "int": "char"}

# Each kind of edit: what to find (its first group is replaced), and with what.
KINDS: dict[str, tuple[str, Callable[[str], str]]] = {
    "constant": (r"(?<![\w.\"'#$-])(\d+)(?![\w.])", lambda number: str(int(number) + 1)),
    "table": (r"[\[{,]\s*(0x[0-9a-fA-F]+|\d+)\s*[,\]}]", lambda number: str(int(number, 0) ^ 1 if number[:2] == "0x" else int(number) ^ 1)),
    "string": (r"\"[^\"\\\n{}%]*([a-z])[^\"a-z\\\n]*\"", str.upper),
    "character": (r"'([!-&(-\[^-}])'", lambda letter: chr(ord(letter) + 1 if letter not in "&[" else 63)),
    "type": (r"(?:\bas |: |\bstatic )(u8|u16|u32|u64|i32|i64|usize|int)\b", WIDTHS.__getitem__),
    "attribute": (r"(#\[(?:should_panic[^\]]*|ignore|default|track_caller|repr\([^)]*\)|cfg\((?!test)[^\]]*)\])", lambda _: ""),
    "operator": (r"(?<=[\w)] )(==|!=|<=|>=|<|>|\+|-|&&|\|\|)(?= [\w(!*])", OPERATORS.__getitem__),
}


@dataclass
class Edit:
    kind: str
    path: Path
    start: int
    end: int
    text: str


def read(path: Path) -> str:
    return path.read_bytes().decode(errors="surrogateescape")


def write(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="surrogateescape"))


def mutants(checkout: Path, flags: list[str]) -> Iterator[Edit]:
    listing = must(["cargo", "mutants", "--list", "--json", *(it for it in flags if it == "--workspace")], checkout).out
    for mutant in json.loads(listing):
        path = checkout / mutant["file"]
        lines = read(path).split("\n")
        start, end = (sum(len(line) + 1 for line in lines[:at["line"] - 1]) + at["column"] - 1
                      for at in (mutant["span"]["start"], mutant["span"]["end"]))
        yield Edit("cargo-mutants", path, start, end, mutant["replacement"])


def other_edits(checkout: Path) -> Iterator[Edit]:
    for name in must(["git", "ls-files", "-z"], checkout).out.split("\0"):
        path = checkout / name
        if not path.is_file() or path.stat().st_size > 1 << 20:
            continue
        text = read(path)
        if path.suffix in SOURCES:
            code = re.sub(r"//[^\n]*|/\*.*?\*/|^#include[^\n]*", lambda it: " " * len(it[0]), text, flags=re.S | re.M)
            for kind, (pattern, replace) in KINDS.items():
                if kind != "operator" or path.suffix != ".rs":
                    yield from (Edit(kind, path, *it.span(1), replace(it[1])) for it in re.finditer(pattern, code))
        elif re.search("test|data|fixture", name) and path.suffix not in NOT_DATA and "CMake" not in name and text:
            yield Edit("data file", path, len(text) // 2, len(text) // 2 + 1, "~")


def first_failures(checkout: Path, flags: list[str], ends: Path, limit: float) -> tuple[float, float] | None:
    """Our seconds and nextest's from the end of the build to the first failure. The records are put back as they were."""
    def after_build(command: list[str], failed: int) -> float | None:
        ends.write_text("")
        code = call([*command, *flags], checkout, limit + BUILD_SECONDS).code
        return time.time() - float(ends.read_text().split()[0]) if code == failed else None

    store = checkout / ".testimpact"
    kept = shutil.copytree(store, ends.with_name("store"))
    ours = after_build([TESTIMPACT, "run", "-q", "--fail-fast"], 1)
    shutil.rmtree(store)
    shutil.move(kept, store)
    theirs = ours and after_build(["cargo-nextest", "nextest", "run", "--max-fail=1:immediate"], 100)
    return (ours, theirs) if ours and theirs else None


def main(scratch: Path) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--edits", type=int, default=sys.maxsize, help="stop after this many edits that fail a test")
    arguments.add_argument("--files", default="", metavar="REGEX", help="edit only the files whose paths match")
    arguments.add_argument("--limit", type=float, default=20, help="seconds after which a suite counts as hung")
    arguments.add_argument("--first-failure", action="store_true", help="also time the first failure beside nextest's")
    arguments.add_argument("--seed", type=int, default=1)
    options, flags = arguments.parse_known_args()
    checkout = options.checkout
    if must(["git", "status", "--porcelain", "-uno"], checkout).out:
        raise SystemExit(f"{checkout} has uncommitted changes")
    ends = clock_builds(checkout, scratch) if options.first_failure else None
    must([TESTIMPACT, "run", "-q", *flags], checkout)
    for test in (select(checkout, flags) or {})["tests"]:
        print(f"selected with no change: {test['id']}: {test['reasons'][0]['name']}")

    pools: dict[str, list[Edit]] = {}
    for edit in [*(mutants(checkout, flags) if is_cargo(checkout) else []), *other_edits(checkout)]:
        if re.search(options.files, str(edit.path.relative_to(checkout))):
            pools.setdefault(edit.kind, []).append(edit)
    generator = random.Random(options.seed)
    counts: Counter[str] = Counter()
    killed: Counter[str] = Counter()
    times: list[tuple[float, float]] = []
    while pools and killed.total() < options.edits:
        kind = generator.choices(list(pools), [12 if it == "cargo-mutants" else 3 if it == "operator" else 1 for it in pools])[0]
        edit = pools[kind].pop(generator.randrange(len(pools[kind])))
        pools = {name: pool for name, pool in pools.items() if pool}
        original = read(edit.path)
        try:
            write(edit.path, original[:edit.start] + edit.text + original[edit.end:])
            if ends and (pair := first_failures(checkout, flags, ends, options.limit)):
                times.append(pair)
                print(f"{edit.path.relative_to(checkout)}: {pair[0]:.2f} s, nextest {pair[1]:.2f} s", flush=True)
            selection = select(checkout, flags)
            everything = selection and select(checkout, ["--all", *flags])
            if not selection or not everything:
                counts["did not build"] += 1
                continue
            chosen = {test["id"] for test in selection["tests"]}
            skipped = [test for test in everything["tests"] if test["id"] not in chosen]
            missed = failures(checkout, flags, skipped, options.limit)
            # A test that passes on a second go is flaky, whatever the edit.
            missed &= failures(checkout, flags, skipped, options.limit) if missed else set()
            tests = [test for test in selection["tests"] if test["kind"] != "doctest"]
            killed[kind] += bool(missed or failures(checkout, flags, tests, options.limit, first=True))
            counts.update({"built": 1, "selected": len(chosen), "tests": selection["total"], "missed": bool(missed)})
            print(f"{killed.total()} of {counts['built']} edits failed a test", end="\r", file=sys.stderr, flush=True)
            if missed:
                line = original.count("\n", 0, edit.start) + 1
                print(f"MISSED {kind} at {edit.path}:{line}, {original[edit.start:edit.end][:60]!r} -> {edit.text!r}: "
                      f"{sorted(missed)[:5]}", flush=True)
        finally:
            write(edit.path, original)
    kinds = ", ".join(f"{number} {kind}" for kind, number in killed.most_common() if number)
    print(f"{checkout.name} {' '.join(flags)}: {counts['built']} edits built, {killed.total()} failed a test ({kinds}); "
          f"{counts['missed']} missed a failing test; {counts['selected'] / max(counts['tests'], 1):.0%} of tests selected")
    if times:
        ours, theirs = (statistics.median(column) for column in zip(*times))
        print(f"first failure: {ours / theirs:.2f}x nextest's over {len(times)} edits (medians {ours:.2f} s and {theirs:.2f} s; "
              f"median ratio {statistics.median(own / other for own, other in times):.2f})")
    return 1 if counts["missed"] else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
