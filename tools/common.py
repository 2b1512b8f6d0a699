"""What the measuring tools share: running commands, and the suites of a Cargo or CMake checkout."""
import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TESTIMPACT = os.environ.get("TESTIMPACT", "testimpact")


@dataclass
class Done:
    code: int | None  # None if it was ended for taking too long
    out: str
    err: str
    seconds: float


def call(command: list[str], folder: Path, limit: float = 3600, env: dict[str, str] | None = None) -> Done:
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL,
                               stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace", start_new_session=True)
    try:
        out, err = process.communicate(timeout=limit)
        return Done(process.returncode, out, err, time.perf_counter() - started)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        out, err = process.communicate()
        return Done(None, out, err, limit)


def must(command: list[str], folder: Path, env: dict[str, str] | None = None) -> Done:
    done = call(command, folder, env=env)
    if done.code != 0:
        raise SystemExit(f"{' '.join(command)} exited with {done.code}:\n{done.out[-2000:]}{done.err[-2000:]}")
    return done


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog="$TESTIMPACT names the program to measure. "
                                     "Options that are not listed go to Cargo, such as --workspace.", allow_abbrev=False)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), help="a Cargo or CMake project")
    return parser


def is_cargo(checkout: Path) -> bool:
    return (checkout / "Cargo.toml").exists()


def clock_builds(checkout: Path, scratch: Path) -> Path:
    """Wraps the Cargo or CMake that runners call. Returns the file in which it notes when each build ends."""
    tool, option = ("cargo", "--no-run") if is_cargo(checkout) else ("cmake", "--build")
    wrapper = scratch / tool
    wrapper.write_text(f'#!/bin/sh\nunset CARGO\n{shlex.quote(shutil.which(tool) or tool)} "$@" || exit\n'
                       f'case "$*" in *{option}*) date +%s.%N >> "$0.ends"; esac\n')
    wrapper.chmod(0o755)
    os.environ.update({"CARGO": str(wrapper)} if is_cargo(checkout) else {"PATH": f"{scratch}:{os.environ['PATH']}"})
    return scratch / f"{tool}.ends"


def select(checkout: Path, flags: list[str]) -> dict[str, Any] | None:
    """The selection, or None if the project does not build."""
    done = call([TESTIMPACT, "select", "--json", *flags], checkout)
    if done.code not in (0, 3):
        raise SystemExit(f"select exited with {done.code}: {done.err[-2000:]}")
    return json.loads(done.out) if done.code == 0 else None


def cargo_suites(checkout: Path, flags: list[str]) -> dict[str, tuple[str, Path]]:
    """Each test program and its folder by suite name, from Cargo alone."""
    suites = {}
    for line in must(["cargo", "test", "--no-run", "--message-format=json", *flags], checkout).out.splitlines():
        message = json.loads(line) if line.startswith('{"reason"') else {}
        if message.get("executable") and message["profile"]["test"]:
            url, _, fragment = message["package_id"].rpartition("#")
            package = fragment.split("@")[0] if "@" in fragment else url.rsplit("/", 1)[-1]
            kind, name = message["target"]["kind"][0], message["target"]["name"]
            suffix = {"test": f"::{name}", **{it: f"::{it}/{name}" for it in ("bin", "example", "bench")}}.get(kind, "")
            suites[package + suffix] = (message["executable"], Path(message["manifest_path"]).parent)
    return suites


def failures(checkout: Path, flags: list[str], tests: list[dict[str, Any]], limit: float, first: bool = False) -> set[str]:
    """Runs `tests` without testimpact. Returns the ids of those that fail, or the suite's name if it crashes or hangs."""
    by_suite: dict[str, list[str]] = {}
    for test in tests:
        by_suite.setdefault(test["suite"], []).append(test["name"])
    programs = cargo_suites(checkout, [it for it in flags if it != "--doc"]) if is_cargo(checkout) and tests else {}
    known = set() if is_cargo(checkout) else {
        it["name"] for it in json.loads(must(["ctest", "--show-only=json-v1"], checkout / "build").out)["tests"]}
    failed: set[str] = set()
    for suite, names in sorted(by_suite.items(), key=lambda item: item[0].startswith("doc:")):
        if suite in programs:
            program, folder = programs[suite]
            done = call([program, "--exact", *names], folder, limit, {"CARGO_MANIFEST_DIR": str(folder), "RUST_BACKTRACE": "0"})
            named = re.findall(r"^test (\S+)(?: - should panic)? \.\.\. FAILED", done.out, re.M)
        elif suite.startswith("doc:"):
            profile = [it for it in flags if it == "--release"]
            done, named = call(["cargo", "test", "--doc", "-p", suite[4:], *profile], checkout, 600), []
        elif set(names) <= known:
            pattern = "|".join(f"^{re.escape(name)}$" for name in names)
            done = call(["ctest", "-j2", "--timeout", str(limit), "-R", pattern], checkout / "build")
            named = re.findall(r"\d+ - (\S+) \(", done.out)
        else:
            found = next(it for it in (checkout / "build").rglob(suite) if it.is_file())
            done = call([str(found), "--gtest_filter=" + ":".join(names)], found.parent, limit)
            named = re.findall(r"^\[  FAILED  \] (\S+\.\S+?)(?:,.*)? \(", done.out, re.M)
        if done.code != 0:
            failed |= {f"{suite} {name}" for name in named} or {suite}
        if failed and first:
            break
    return failed
