#!/usr/bin/env python3
"""Times testimpact beside the ordinary runners on any checkout, and prints ratios: medians of runs that take turns.

It removes the checkout's records and analyses. A CMake checkout has to be configured in `build`.
"""
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common import TESTIMPACT, call, is_cargo, must, parser


def size(folder: Path) -> float:
    """In MB, counting a file with several names once."""
    return int(must(["du", "-sb", str(folder)], folder).out.split()[0]) / 1e6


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


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--edit", type=Path, help="a source file to add a comment to, to time what follows a rebuild")
    arguments.add_argument("--peer", action="store_true", help="also time cargo-affected")
    options, flags = arguments.parse_known_args()
    checkout, cargo = options.checkout, is_cargo(options.checkout)
    build = checkout / ("target" if cargo else "build")
    no_op = ["cargo", "test", "--no-run", *flags] if cargo else ["cmake", "--build", "build"]
    runner = ["cargo", "nextest", "run", "--no-fail-fast", *flags] if cargo else ["ctest", "--test-dir", "build", f"-j{os.cpu_count()}"]
    run = [TESTIMPACT, "run", *flags]
    # nextest runs no doctests.
    record = [*run, "--tests"] if cargo else run

    def timed(command: list[str]) -> Callable[[], float]:
        return lambda: call(command, checkout).seconds

    def forget() -> None:
        for folder in (checkout / ".testimpact", build / ".testimpact-cache"):
            shutil.rmtree(folder, ignore_errors=True)

    def afresh(command: list[str]) -> Callable[[], float]:
        return lambda: (forget(), timed(command)())[1]

    must(no_op, checkout)
    forget()
    built = size(build)
    collect = [TESTIMPACT, "collect", "--", *runner]
    ours = {"recording into an empty store": afresh(record), "collect into an empty store": afresh(collect), "collect again": timed(collect)}
    if options.peer:
        must(["cargo", "affected", "collect", "--", *flags], checkout)
        ours["cargo-affected's recording"] = timed(["cargo", "affected", "collect", "--", *flags])
    compare(" ".join(runner[:2]), options.rounds, timed(runner), ours)
    forget()
    print(f"peak memory: {peak_memory(run, checkout):.0f} MB")
    must(run, checkout)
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
        path, original = checkout / options.edit, (checkout / options.edit).read_bytes()

        def rebuild() -> float:
            path.write_bytes(b"// An edit.\n" + path.read_bytes())
            return timed(no_op)()
        try:
            compare("that incremental build", options.rounds, rebuild,
                    {"choosing after a build": lambda: timed([TESTIMPACT, "select", *flags])() - timed(no_op)()})
        finally:
            path.write_bytes(original)
    return 0


if __name__ == "__main__":
    sys.exit(main())
