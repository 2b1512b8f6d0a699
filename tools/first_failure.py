#!/usr/bin/env python3
"""Applies cargo-mutants' edits to a clean Cargo checkout, and times the first failure beside nextest's.

Both clocks start once the build has ended. Every edit starts from the same records, so no earlier failure helps.
"""
import random
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from common import TESTIMPACT, call, must, parser
from safety import mutants, read, write


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--edits", type=int, default=30, help="stop after this many edits that fail a test")
    arguments.add_argument("--files", default="", metavar="REGEX", help="edit only the files whose paths match")
    arguments.add_argument("--limit", type=float, default=30, help="seconds after which a run counts as hung")
    options, flags = arguments.parse_known_args()
    checkout, flags = options.checkout, ["--tests", *flags]
    no_op, store = ["cargo", "test", "--no-run", *flags], checkout / ".testimpact"
    must([TESTIMPACT, "run", "-q", *flags], checkout)
    edits = [edit for edit in mutants(checkout, flags) if re.search(options.files, str(edit.path.relative_to(checkout)))]
    random.Random(1).shuffle(edits)
    times: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as scratch:
        kept = shutil.copytree(store, Path(scratch) / "store")
        while edits and len(times) < options.edits:
            edit = edits.pop()
            original = read(edit.path)
            try:
                write(edit.path, original[:edit.start] + edit.text + original[edit.end:])
                if call(no_op, checkout).code != 0:
                    continue
                ours = call([TESTIMPACT, "run", "-q", "--fail-fast", *flags], checkout, options.limit)
                if ours.code == 1:
                    theirs = call(["cargo", "nextest", "run", "--fail-fast", *flags], checkout, options.limit)
                    cargo = call(no_op, checkout).seconds
                    times.append((ours.seconds - cargo, theirs.seconds - cargo))
                    print(f"{edit.path.relative_to(checkout)}: {times[-1][0]:.2f} s, nextest {times[-1][1]:.2f} s", flush=True)
            finally:
                write(edit.path, original)
                shutil.rmtree(store)
                shutil.copytree(kept, store)
    print(f"first failure, against nextest: {statistics.median(own / other for own, other in times):.2f}x over {len(times)} edits")
    return 0


if __name__ == "__main__":
    sys.exit(main())
