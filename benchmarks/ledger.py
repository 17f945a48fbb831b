"""Count the work that solves ask of a GPU, and price it by a fixed model. Nothing here is timed.

Run it as `tools/gpusim/run python benchmarks/ledger.py`. The parts are
  model   a whole solve's modelled time by phase, beside the FP64 solve's; harness/yardstick.py has the prices
  calls   calls from the host in fp16x3, and those of a small system
  work    flops, waits, bytes and peak memory in fp16
"""

import argparse
import json
import os
from dataclasses import fields, replace
from typing import Any

os.environ.setdefault("GPUSIM_MEMORY", "80")  # the simulator reads it when CuPy is imported

from harness import counts
from harness.arguments import parser_for, positive
from harness.modelled import SYSTEMS, model
from harness.output import Row, print_table, save
from harness.phases import PHASES
from harness.targets import ORDER
from harness.yardstick import CARDS

from tcsolve.device import gpu
from tcsolve.device.profile import TABLE, Profile

PARTS = "model", "calls", "work"
SUMMARY = [
    *((key, key, "") for key in ("matrix", "precision", "applications")),
    *((phase, f"phases.{phase}", ".1f") for phase in PHASES),
    *((key, key, ".1f") for key in ("further", "total", "idle")),
    ("calls", "calls", ""),
    ("FP64", "fp64", ".1f"),
    ("speedup", "speedup", ".2f"),
    ("target", "target", ""),
    ("met", "met", ""),
]
KERNELS = [
    *((key, key, "") for key in ("kernel", "phase", "runs")),
    *((key, key, ".2f") for key in ("alone", "idle", "charged")),
]
_LEAST_SHOWN = 0.1  # ms


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    kinds = {field.name: type(getattr(TABLE["h100"], field.name)) for field in fields(Profile)}
    if name not in kinds:
        raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(kinds)}")
    if kinds[name] is str:
        return name, value
    parsed = json.loads(value.lower())
    if not isinstance(parsed, int | float) or isinstance(parsed, bool) != (kinds[name] is bool):
        raise ValueError(text)
    return name, parsed


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__, repeats=None)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--cases", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    add("--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="change the GPU's profile")
    add("--precision", default="auto", help="that of the modelled solve (%(default)s)")
    add("--kernels", action="store_true", help="break the modelled time down by kernel")
    add("--n", type=positive, default=ORDER, help="the order of the dry run (%(default)s)")
    add("--small", type=positive, default=4096, help="the order of the run that is executed (%(default)s)")
    arguments = parser.parse_args()
    if arguments.n % arguments.small:
        parser.error("--n must be a multiple of --small")
    return arguments


def report_model(arguments: argparse.Namespace, profiles: dict[str, Profile]) -> list[Row]:
    rows, n = [], arguments.n
    for name in arguments.cases:
        matrix = SYSTEMS[name].build(arguments.small)
        for card, profile in profiles.items():
            rows.append(row := model(name, matrix, n, card, profile, precision=arguments.precision))
            if arguments.kernels:
                shown = (
                    line for line in row["kernels"] if max(line["alone"], line["charged"]) >= _LEAST_SHOWN
                )
                print_table(f"{name} on {card.upper()}: modelled ms by kernel", KERNELS, shown)
    for card in profiles:
        title = f"{card.upper()}, n = {n}: modelled ms, with iterations from n = {arguments.small}"
        print_table(title, SUMMARY, (row for row in rows if row["card"] == card))
    print()
    return rows


def main() -> None:
    arguments = parse()
    profiles = {card: replace(TABLE[card], **dict(arguments.set)) for card in arguments.cards}
    if "model" in arguments.parts:
        rows = report_model(arguments, profiles)
        save(arguments.json, {"modelled": True, "settings": dict(arguments.set)}, results=rows)
    profile = profiles.get("a100") or profiles["h100"]  # the simulator's own GPU, if it was asked for
    with gpu().tuned(profile):
        if "calls" in arguments.parts:
            for n in 4096, arguments.n:
                counts.calls(n, arguments.small, profile)
            counts.small_system()
        if "work" in arguments.parts:
            counts.driver()
            counts.solves("gaussian")
            counts.solves("dominant")


if __name__ == "__main__":
    main()
