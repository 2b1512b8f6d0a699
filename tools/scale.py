#!/usr/bin/env python3
"""Records a generated project at two sizes, and prints how the time and memory of `select` and `compare` grow.

Each program has 20,000 methods and 1,000 tests. Between the two builds, one method changes in a tenth of the programs.
"""
import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import TESTIMPACT, must

METHODS, TESTS, SHARED = 20_000, 1_000, 200
# It takes libtest's command line, and the name in `mark` says so. Each test calls the shared methods and its own.
MAIN = f"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern int (*const methods[])(void);
const char mark[] = "libtest-mimic";
int main(int count, char **words) {{
    if (!strcmp(words[1], "--list")) {{
        for (int test = 0; count == 4 && test < {TESTS}; test++) printf("case_%d: test\\n", test);
        return 0;
    }}
    for (int index = 0; index < {SHARED}; index++) methods[index]();
    for (int index = 0; index < {METHODS // TESTS}; index++) methods[atoi(words[2] + 5) * {METHODS // TESTS} + index]();
    return 0;
}}
"""


def link(folder: Path, version: int) -> Path:
    code = "".join(f".type method_{it},@function; method_{it}: mov ${it + version * (it == METHODS // 2)},%eax; ret; "
                   f".size method_{it},6\n" for it in range(METHODS))
    table = "".join(f".quad method_{it}\n" for it in range(METHODS))
    (folder / "main.c").write_text(MAIN)
    (folder / "methods.s").write_text(f'{code}.data; .globl methods; methods:\n{table}.section .note.GNU-stack,""\n')
    must(["cc", "main.c", "methods.s", "-o", f"version{version}"], folder)
    return folder / f"version{version}"


def cost(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and the most resident memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen([TESTIMPACT, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{arguments[0]} failed in {folder}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def prepare(project: Path, programs: int, before: Path, after: Path) -> None:
    (project / "out").mkdir(parents=True)
    tests = "".join(f"[[test]]\nprogram = 'out/suite{it}'\n" for it in range(programs))
    (project / "testimpact.toml").write_text(f"[build]\ncommand = 'true'\nfolder = 'out'\n{tests}")
    for index in range(programs):
        shutil.copy(before, project / f"out/suite{index}")
    print(f"{programs * TESTS} tests recorded in {must([TESTIMPACT, 'run', '-q'], project).seconds:.0f} s", flush=True)
    must([TESTIMPACT, "build", "add", "before"], project)
    for index in range(0, programs, 10):
        shutil.copy(after, project / f"out/suite{index}")
    must([TESTIMPACT, "build", "add", "after"], project)
    if len(must([TESTIMPACT, "select", "--format", "ids"], project).out.splitlines()) != programs // 10:
        raise SystemExit("the edit should select one test of each changed program")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--keep", type=Path, help="a folder for the projects, which are then made only once")
    kept = arguments.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        versions = link(Path(scratch), 0), link(Path(scratch), 1)
        projects = {programs: (kept or Path(scratch)) / f"programs{programs}" for programs in (10, 100)}
        for programs, project in projects.items():
            if not project.exists():
                prepare(project, programs, *versions)
        for command in (["select"], ["compare", "before"]):
            rounds = [[cost(command, project) for project in projects.values()] for _ in range(5)]
            for at, unit in enumerate(("s", "MB")):
                small, large = (statistics.median(row[size][at] for row in rounds) for size in (0, 1))
                print(f"{command[0]}: {statistics.median(row[1][at] / row[0][at] for row in rounds):.1f}x ({large:.4g} {unit}, {small:.4g} {unit})")


if __name__ == "__main__":
    main()
