"""docs/faults.md names only tests that exist."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_every_fault_names_tests_that_exist():
    page, missing = (TESTS.parent / "docs" / "faults.md").read_text(), []
    rows = re.findall(r"^\| [^*|].*", page, re.MULTILINE)[1:]
    for row in rows:
        named = re.findall(r"`(\w+\.py)?::(\w+)`", row)
        assert named and named[0][0] and len(named) == row.count("::"), row
        for file, name in named:
            if file:
                (path,) = TESTS.glob(f"*/{file}")
            if f"\ndef {name}(" not in path.read_text():
                missing.append(f"{path.name}::{name}")
    assert rows and not missing
