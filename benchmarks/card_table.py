"""Make the manual's table of measured speeds from files that card.py wrote."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from harness.comparison import AUTO
from harness.gpu_peers import FP64_CHOLESKY, FP64_SOLVE, REFINING
from harness.output import FORMAT_VERSION, Row, cell
from harness.targets import ANSWERED

BEGIN, END = "<!-- measured: begin -->", "<!-- measured: end -->"
_HEAD = [
    "| Card | Matrix | n | Format | Seconds | Speed over FP64 | Speed over cuSOLVER's best refinement |",
    "| --- | --- | --- | --- | --- | --- | --- |",
]


class Refusal(Exception):
    """Why a file's figures may not be published."""


def answered(row: Row) -> bool:
    return row["backward_error"] is not None and row["backward_error"] <= ANSWERED


def line(card: str, ours: Row, rows: list[Row]) -> str:
    system = ours["matrix"], ours["n"]
    if not answered(ours):
        raise Refusal(f"tcsolve's answer is wrong for the matrix {system[0]} at n = {system[1]}")
    seconds = {r["solver"]: r["seconds"] for r in rows if (r["matrix"], r["n"]) == system and answered(r)}
    speeds = [
        cell(min((seconds[name] / ours["seconds"] for name in peers if name in seconds), default=None), ".2f")
        for peers in ((FP64_SOLVE, FP64_CHOLESKY), REFINING)
    ]
    formats = ours.get("precision", "-").replace(">", ", then ")  # it is absent if time ran out
    cells = card, ours["matrix"], f"{ours['n']:d}", formats, f"{ours['seconds']:#.3g}", *speeds
    return f"| {' | '.join(' '.join(text.replace('|', ' ').split()) for text in cells)} |"


def lines_of(data: Any) -> list[str]:
    if data["format_version"] != FORMAT_VERSION:
        raise Refusal(f"it has format {data['format_version']!r}, and this script reads {FORMAT_VERSION}")
    if data["simulated"]:
        raise Refusal("it comes from the simulator, whose times mean nothing")
    if data["rehearsal"]:
        raise Refusal("it comes from a rehearsal (--small), whose times mean nothing")
    stages = data["stages"]
    if (status := stages.get("check", {"status": "not run"})["status"]) != "ok":
        raise Refusal(f"its check did not pass (status: {status})")
    rows = [row for name in stages if name.startswith("peers") for row in stages[name].get("results", [])]
    if not all(isinstance(row["seconds"], int | float) and 0 < row["seconds"] < math.inf for row in rows):
        raise Refusal("it is damaged: a time is not a positive number")
    if not (ours := [row for row in rows if row["solver"] == AUTO]):
        raise Refusal("it holds no timed solve")
    return [line(data["machine"]["label"], row, rows) for row in ours]


def read(path: Path) -> list[str]:
    try:
        return lines_of(json.loads(path.read_bytes()))
    except OSError as error:
        cause = f"it cannot be read: {error.strerror}"
    except Refusal as error:
        cause = str(error)
    except KeyError as error:
        cause = f"it is damaged, or not from card.py: the key {error} is missing"
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        what = "it is not JSON" if isinstance(error, json.JSONDecodeError) else "a value is of the wrong kind"
        cause = f"it is damaged: {what} ({error})"
    sys.exit(f"{path} is refused, because {cause}")


def write(table: str, page: Path) -> None:
    try:
        before, _, rest = page.read_text("utf-8").partition(BEGIN)
        _, end, after = rest.partition(END)
        if not end:
            sys.exit(f"{page} needs the line {BEGIN}, and after it {END}")
        page.write_text(f"{before}{BEGIN}\n\n{table}\n\n{END}{after}", "utf-8")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot rewrite {page}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="one for each GPU")
    parser.add_argument(
        "--into", type=Path, metavar="PAGE", help=f"replace what lies between {BEGIN} and {END} in this page"
    )
    arguments = parser.parse_args()
    table = "\n".join([*_HEAD, *(text for path in arguments.files for text in read(path))])
    if arguments.into:
        write(table, arguments.into)
    else:
        print(table)


if __name__ == "__main__":
    main()
