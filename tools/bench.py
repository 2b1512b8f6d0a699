#!/usr/bin/env python3
"""Times testimpact beside the ordinary runners on any checkout, and prints ratios: medians of runs that take turns.

It removes the checkout's records and analyses. A CMake checkout has to be configured in `build`.
"""
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import TESTIMPACT, call, cargo_suites, clock_builds, is_cargo, must, parser


def size(folder: Path) -> float:
    """In MB, counting a file with several names once."""
    return int(must(["du", "-sb", str(folder)], folder.parent).out.split()[0]) / 1e6


def peak_memory(command: list[str], folder: Path) -> float:
    """The most anonymous memory of the process itself, in MB."""
    process, peak = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak = max([peak, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.01)
    return peak / 1000


def compare(title: str, rounds: int, theirs: Callable[[], float], ours: dict[str, Callable[[], float]]) -> None:
    times = [[theirs(), *(it() for it in ours.values())] for _ in range(rounds)]
    for column, name in enumerate(ours, 1):
        own, other = (statistics.median(row[at] for row in times) for at in (column, 0))
        print(f"{name}, against {title}: {statistics.median(row[column] / row[0] for row in times):.2f}x ({own:.3f} s, {other:.3f} s)", flush=True)


def ctest_by_case(checkout: Path, scratch: Path) -> list[str]:
    """CTest with a process for each GoogleTest case, as `gtest_discover_tests` gives and as nextest runs Rust's."""
    lines = []
    for test in json.loads(must(["ctest", "--show-only=json-v1"], checkout / "build").out)["tests"]:
        folder = next(it["value"] for it in test["properties"] if it["name"] == "WORKING_DIRECTORY")
        listing = call([*test["command"], "--gtest_list_tests"], Path(folder)).out
        cases = [[f"--gtest_filter={group}{case}"] for group, members in re.findall(r"^(\S+\.)(?:  #.*)?\n((?:  .*\n)+)", listing, re.M)
                 for case in re.findall(r"^  (\S+)", members, re.M)]
        for case in cases or [[]]:
            name, words = f"test{len(lines)}", " ".join(f"[==[{word}]==]" for word in [*test["command"], *case])
            lines.append(f"add_test({name} {words})\nset_tests_properties({name} PROPERTIES WORKING_DIRECTORY [==[{folder}]==])\n")
    (scratch / "CTestTestfile.cmake").write_text("".join(lines))
    return ["ctest", "--test-dir", str(scratch), f"-j{os.cpu_count()}"]


def first_start_by_runner(checkout: Path, flags: list[str], scratch: Path) -> float:
    """When the first test of a Cargo project could start. A runner stands in for the tests, and fails them."""
    runner, starts = scratch / "runner", scratch / "runner.starts"
    # The program starts twice, on no test. What the first start takes longer than the second is our time too.
    runner.write_text('#!/bin/sh\ncase "$*" in *--list*) exec "$@"; esac\n'
                      'echo $(for _ in 1 2; do "$1" --exact "" >&2; date +%s.%N; done) >> "$0.starts"; exit 1\n')
    runner.chmod(0o755)
    starts.write_text("")
    call([TESTIMPACT, "run", "-q", "--tests", "--fail-fast", *flags], checkout, env={"CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER": str(runner)})
    return min(2 * float(first) - float(second) for first, second in map(str.split, starts.read_text().splitlines()))


def first_start_by_events(checkout: Path, flags: list[str], _scratch: Path) -> float:
    """The same for any project. It is a little late, as JSON has to name unreached code before the tests start."""
    with subprocess.Popen([TESTIMPACT, "run", "--all", "--json", *flags], cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        lines = [(time.time(), line) for line in run.stdout or []]
    return min(at - float(event["seconds"]) for at, line in lines if (event := json.loads(line))["event"] == "test_finished")


def time_to_first_test(checkout: Path, flags: list[str], edited: Path, rounds: int) -> None:
    """After each comment added to `edited`: our time from the build's end to the first test's start, against the build's."""
    original, environment, ratios = edited.read_bytes(), dict(os.environ), []
    first_start = first_start_by_runner if is_cargo(checkout) else first_start_by_events
    with tempfile.TemporaryDirectory() as scratch:
        ends = clock_builds(checkout, Path(scratch))
        try:
            # The first round only teaches us the runner, and the second warms the incremental build.
            for _ in range(rounds + 2):
                edited.write_bytes(b"/* An edit. */\n" + edited.read_bytes())
                ends.write_text("")
                started, ready = time.time(), first_start(checkout, flags, Path(scratch))
                ratios += [(ready - float(end), float(end) - started) for end in ends.read_text().split()[-1:]]
        finally:
            edited.write_bytes(original)
            os.environ.clear()
            os.environ.update(environment)
    own, build = (statistics.median(column) for column in zip(*ratios[-rounds:]))
    print(f"from the build's end to the first test, against that build: "
          f"{statistics.median(it[0] / it[1] for it in ratios[-rounds:]):.3f}x ({own:.3f} s, {build:.3f} s)", flush=True)


def time_one_test(checkout: Path, flags: list[str], test: str, rounds: int) -> None:
    suite, name = test.split(" ", 1)
    program, folder = cargo_suites(checkout, flags)[suite]

    def recorded() -> float:
        events = map(json.loads, must([TESTIMPACT, "run", "--json", "--all", test, *flags, "--", "--exact"], checkout).out.splitlines())
        return float(next(it["seconds"] for it in events if it.get("id") == test and it["event"] == "test_finished"))
    compare("the bare test", rounds, lambda: must([program, "--exact", name], folder).seconds, {f"{test}, recorded": recorded})


def disk_over_edits(checkout: Path, flags: list[str], build: Path, count: int) -> None:
    """Runs after each of `count` edits, which add a statement to a random function and stay."""
    sources = [checkout / it for it in must(["git", "ls-files", "*src/*.rs"], checkout).out.splitlines()]
    originals, generator, sizes = {path: path.read_text() for path in sources}, random.Random(1), []
    try:
        for edit in range(count):
            starts = [(path, it.end()) for path in sources for it in re.finditer(r"^ *(pub(\(\w+\))? )?fn .*\{$", path.read_text(), re.M)]
            path, start = generator.choice(starts)
            text = path.read_text()
            path.write_text(f"{text[:start]}\ncore::hint::black_box({edit});{text[start:]}")
            must([TESTIMPACT, "run", "-q", "--tests", *flags], checkout)
            sizes.append(size(checkout / ".testimpact") + size(build / ".testimpact-cache"))
    finally:
        for path, text in originals.items():
            path.write_text(text)
    quarters = ", ".join(f"{max(sizes[it * count // 4:(it + 1) * count // 4]):.1f}" for it in range(4))
    print(f"most extra disk in each quarter of {count} edits: {quarters} MB; the build folder has {size(build):.0f} MB")


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--edit", type=Path, help="a source file to add a comment to, to time what follows a rebuild")
    arguments.add_argument("--one", action="append", metavar="ID", help="only time this Cargo test, recorded against bare")
    arguments.add_argument("--collect", action="store_true", help="also time `collect` around the ordinary runner")
    arguments.add_argument("--disk", type=int, metavar="EDITS", help="only measure the disk over this many edits of a Cargo project")
    arguments.add_argument("--peer", action="store_true", help="also time cargo-affected")
    arguments.add_argument("--by-case", action="store_true", help="also time CTest with a process for each GoogleTest case")
    options, flags = arguments.parse_known_args()
    checkout, cargo = options.checkout, is_cargo(options.checkout)
    build = checkout / ("target" if cargo else "build")
    no_op = ["cargo", "test", "--no-run", *flags] if cargo else ["cmake", "--build", "build"]
    runner = ["cargo", "nextest", "run", "--no-fail-fast", *flags] if cargo else ["ctest", "--test-dir", "build", f"-j{os.cpu_count()}"]
    run = [TESTIMPACT, "run", *flags]
    # nextest runs no doctests.
    record = [*run, "--tests"] if cargo else run

    def timed(command: list[str]) -> Callable[[], float]:
        def seconds() -> float:
            done = call(command, checkout)
            if done.code == 2:
                raise SystemExit(f"{' '.join(command)} refused its options:\n{done.err[-2000:]}")
            return done.seconds
        return seconds

    def forget() -> None:
        for folder in (checkout / ".testimpact", build / ".testimpact-cache"):
            shutil.rmtree(folder, ignore_errors=True)

    def afresh(command: list[str]) -> Callable[[], float]:
        return lambda: (forget(), timed(command)())[1]

    must(no_op, checkout)
    for test in options.one or []:
        time_one_test(checkout, flags, test, options.rounds)
    if options.one:
        return 0
    forget()
    if options.disk:
        disk_over_edits(checkout, flags, build, options.disk)
        return 0
    built = size(build) - (size(build / "affected") if (build / "affected").exists() else 0)
    collect = [TESTIMPACT, "collect", "--", *runner]
    ours = {"recording into an empty store": afresh(record)}
    if options.collect:
        ours |= {"collect into an empty store": afresh(collect), "collect again": timed(collect)}
    if options.peer:
        peer = ["cargo", "affected", "collect", "--", "--no-fail-fast", *flags]
        call(peer, checkout)
        print(f"cargo-affected's extra disk: {size(build / 'affected') / built:.0%}, with a store of {size(build / 'affected/coverage.db'):.1f} MB")
        ours["cargo-affected's recording"] = timed(peer)
    if cargo:
        ours["cargo test"] = timed(["cargo", "test", "--tests", "--no-fail-fast", *flags])
    compare(" ".join(runner[:2]), options.rounds, timed(runner), ours)
    if options.by_case:
        with tempfile.TemporaryDirectory() as scratch:
            by_case = ctest_by_case(checkout, Path(scratch))
            compare("CTest by case", options.rounds, lambda: must(by_case, checkout).seconds, {"recording into an empty store": afresh(record)})
    forget()
    print(f"peak memory: {peak_memory(run, checkout):.0f} MB")
    call(run, checkout)
    store = size(checkout / ".testimpact")
    print(f"store: {store:.1f} MB; extra disk: {(store + size(build / '.testimpact-cache')) / built:.1%} of the build folder")
    print(f"extra compilation: {'some' if 'Compiling' in must(no_op, checkout).err else 'none'}")

    quick = {"a run with no change": timed(run)}
    quick |= {"cargo-affected with no change": timed(["cargo", "affected", "run", "--", *flags])} if options.peer else {}
    compare("the no-op build", options.rounds * 5, timed(no_op), quick)
    with subprocess.Popen([TESTIMPACT, "serve"], cwd=checkout, stderr=subprocess.DEVNULL) as server:
        time.sleep(0.2)
        compare("the no-op build", options.rounds * 5, timed(no_op), {"the same with serve": timed(run)})
        server.terminate()

    if options.edit:
        time_to_first_test(checkout, flags, checkout / options.edit, options.rounds * 2)
    return 0


if __name__ == "__main__":
    sys.exit(main())
