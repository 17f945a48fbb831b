"""``tcsolve check``: whether this machine gives right answers."""

import platform
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tcsolve import mpi
from tcsolve.cli.check.cases import METHODS, Case, formats_of, local_cases
from tcsolve.cli.check.verdict import Place, Verdict, try_case, try_product
from tcsolve.cli.devices import Pairs, chosen_device, cuda_facts, missing_gpu, package_versions, settings_of
from tcsolve.cli.display import activity, show, show_pairs, show_table
from tcsolve.cli.errors import Exit
from tcsolve.cli.ranks import Ranks
from tcsolve.device import Device, profile_file
from tcsolve.device.cuda.gpu import Cuda
from tcsolve.mpi.transports import describe
from tcsolve.precision import PRECISIONS

_TYPES = {"real": float, "complex": complex}
_BLOCK = 16  # several blocks for each of a few ranks
_FAULTS_SHOWN = 10  # after an error of the device, every later case repeats it


class Row(NamedTuple):
    """A case with the verdicts of every rank, for real and for complex data."""

    name: str
    precision: str
    verdicts: dict[str, list[Verdict]]


def run_check(name: str | None, mpi: bool, progress: bool) -> Exit:
    ranks = Ranks.as_launched(mpi)
    with ranks.one_voice():
        device = chosen_device(name, ranks)
        facts = ranks.allgather(_facts(device))
        transport = describe() if ranks.size > 1 else None
        if ranks.is_root:  # before any solve, so that a crash still leaves these
            _show_facts(facts, transport, looked_for_gpu=name is None)
        of_ranks = ranks.allgather(formats_of(device))
        formats = [name for name in of_ranks[0] if all(name in theirs for theirs in of_ranks)]
        with device.active():
            rows = [_product_row(name, device, ranks) for name in formats]
            for case, place in _cases(formats, ranks):
                with activity(f"{case.name} in {case.precision}", progress and ranks.is_root):
                    rows.append(_row(case, place, device, ranks))
        if ranks.is_root:
            return _conclude(rows, device, ranks.size)
    return Exit.OK


def _facts(device: Device) -> Pairs:
    facts = [("device", device.label if device.is_gpu else device.kind()), ("settings", settings_of(device))]
    return facts + cuda_facts(device) if isinstance(device, Cuda) else facts


def _show_facts(of_ranks: list[Pairs], transport: str | None, looked_for_gpu: bool) -> None:
    pairs = list(dict.fromkeys(pair for facts in of_ranks for pair in facts))
    if looked_for_gpu:
        pairs += missing_gpu()
    if transport:
        pairs.append(("MPI", f"{len(of_ranks)} ranks, {transport}"))
    pairs += [("profile", str(profile_file.location())), ("system", platform.platform())]
    show_pairs(pairs + package_versions())
    show()


def _product_row(name: str, device: Device, ranks: Ranks) -> Row:
    tried = {label: try_product(device, PRECISIONS[name], dtype) for label, dtype in _TYPES.items()}
    return Row("product", name, {label: ranks.allgather(verdict) for label, verdict in tried.items()})


def _cases(formats: list[str], ranks: Ranks) -> Iterator[tuple[Case, Place | None]]:
    """Yield the cases that every rank solves by itself, and then those that the ranks solve together."""
    yield from ((case, None) for case in local_cases(formats))
    if ranks.size == 1:
        return
    low = "fp16" if "fp16" in formats else "fp32"
    squarest = max(p for p in range(1, ranks.size + 1) if ranks.size % p == 0 and p * p <= ranks.size)
    for grid in dict.fromkeys([(1, ranks.size), (ranks.size // squarest, squarest)]):
        spread = partial(mpi.distribute, comm=ranks.comm, grid=grid, block=_BLOCK)
        for method, build in METHODS.items():
            yield Case(f"{method} on {grid[0]} x {grid[1]} ranks", build, low, method), spread


def _row(case: Case, place: Place | None, device: Device, ranks: Ranks) -> Row:
    verdicts = {
        label: ranks.allgather(try_case(case, dtype, device, place)) for label, dtype in _TYPES.items()
    }
    if place is None:
        return Row(case.name, case.precision, verdicts)
    for of_ranks in verdicts.values():
        for rank, verdict in enumerate(of_ranks):
            if not (verdict.fault or of_ranks[0].fault) and verdict.answer != of_ranks[0].answer:
                of_ranks[rank] = verdict._replace(fault="x differs from rank 0's")
    transport = verdicts["real"][0].transport
    return Row(f"{case.name}, {transport}" if transport else case.name, case.precision, verdicts)


def _cell(of_ranks: list[Verdict]) -> str:
    if any(verdict.fault for verdict in of_ranks):
        return "FAILED"
    worst = max(of_ranks, key=lambda verdict: verdict.error or 0)
    if worst.error is None:
        return "ok   refused"
    return f"ok {worst.error:4.1f} u {worst.iterations or '':>3}".rstrip()


def _conclude(rows: list[Row], device: Device, ranks: int) -> Exit:
    table = [[row.name, row.precision, *map(_cell, row.verdicts.values())] for row in rows]
    show_table(["case", "format", *_TYPES], table)
    show("\nThe figures are the error in roundoffs, recomputed on the host, and the iterations.")
    faults = []
    for row in rows:
        for label, of_ranks in row.verdicts.items():
            for rank, verdict in enumerate(of_ranks):
                if verdict.fault:
                    where = f", rank {rank}" if ranks > 1 else ""
                    faults.append(f"{row.name}, {row.precision}, {label}{where}: {verdict.fault}")
                    break
    for fault in faults[:_FAULTS_SHOWN]:
        show(f"FAILED {fault}")
    total = len(rows) * len(_TYPES)
    place = f"{ranks} ranks ({'GPUs' if device.is_gpu else 'CPUs'})" if ranks > 1 else device.name
    if faults:
        show(f"{len(faults)} of {total} checks FAILED on {place}.")
        return Exit.FAILED
    show(f"All {total} checks passed on {place}.")
    return Exit.OK
