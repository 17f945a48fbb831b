"""``tcsolve tune``: measure a device, save its profile, and say whether tcsolve pays on it."""

import math
import time
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tcsolve import __version__
from tcsolve.cli.devices import chosen_device, missing_gpu
from tcsolve.cli.display import activity, show, show_pairs, show_table, show_warning
from tcsolve.cli.errors import Exit, UsageError
from tcsolve.cli.profile import add_entries, prepare
from tcsolve.cli.ranks import Ranks
from tcsolve.cli.tune import alternatives, constants, payoff
from tcsolve.device import Device, profile_file
from tcsolve.device.profile import Profile

_SHARE_OF_RACES = 0.6  # of the budget; the comparison gets the rest
_UNSTEADY = 0.5  # the range of a solve's times over their median


class Tuned(NamedTuple):
    """What was found for one kind of device."""

    kind: str
    peer: str
    profile: Profile
    settings: list[str]  # those that it has a choice of
    order: int
    races: list[alternatives.Race]
    comparisons: list[payoff.Comparison]

    def entry(self) -> dict[str, Any]:
        return profile_file.entry_of(
            self.profile,
            date=datetime.now(UTC).date().isoformat(),
            tcsolve_version=__version__,
            order=self.order,
            races={race.setting: list(race.seconds.items()) for race in self.races},
            comparisons=[comparison._asdict() for comparison in self.comparisons],
            pays_from=payoff.pays_from(self.comparisons),
        )


def run_tune(name: str | None, budget: float, mpi: bool, progress: bool) -> Exit:
    ranks = Ranks.as_launched(mpi)
    path = profile_file.location()
    progress = progress and ranks.is_root
    with ranks.one_voice():
        if not 0 < budget < math.inf:
            raise UsageError(f"--budget must be a positive number of seconds, not {budget:g}")
        device = chosen_device(name, ranks)
        ranks.from_root(lambda: prepare(path))
        # The first rank with each kind of device measures it, while the others sleep.
        measures = ranks.allgather(device.kind()).index(device.kind()) == ranks.rank
        if ranks.is_root:
            if name is None and (no_gpu := missing_gpu()):
                show_pairs(no_gpu)
            show(f"Tuning {device.name} ({device.kind()}) for about {budget:g} s. Leave it alone meanwhile.")

        def publish(mine: Tuned | None) -> list[Tuned]:
            found = [tuned for tuned in ranks.allgather(mine) if tuned]
            ranks.from_root(lambda: add_entries(path, {tuned.kind: tuned.entry() for tuned in found}))
            return found if ranks.is_root else []

        with device.active():
            with activity("measuring rates and racing settings", progress):
                mine, deadline = _tune(device, budget) if measures else (None, 0.0)
            for tuned in publish(mine):  # now, so that an interrupt cannot lose it
                _show_settings(tuned)
            if ranks.is_root:
                show(f"\nSaved in {path}.")
            if mine:
                with device.tuned(mine.profile), activity("timing solve beside FP64", progress):
                    mine = mine._replace(comparisons=payoff.comparisons(device, deadline))
            for tuned in publish(mine):
                _show_payoff(tuned)
    return Exit.OK


def _tune(device: Device, budget: float) -> tuple[Tuned, float]:
    """Return the best settings, starting from the present ones, and the time at which the budget ends."""
    profile = constants.measured(device)  # this also compiles kernels, which is not held against the budget
    began = time.monotonic()
    order = alternatives.affordable_order(device, profile, _SHARE_OF_RACES * budget)
    profile, races = alternatives.best_settings(device, profile, order, began + _SHARE_OF_RACES * budget)
    settings = [setting for setting, values, _ in alternatives.ALTERNATIVES if values(device)]
    return Tuned(device.kind(), payoff.peer_name(device), profile, settings, order, races, []), began + budget


def _show_settings(tuned: Tuned) -> None:
    found = tuned.profile
    races = {race.setting: race for race in tuned.races}
    rates = {"fp16": found.fp16, "tf32": found.tf32} if found.fp16 != found.fp32 else {}
    rates |= {"fp32": found.fp32, "fp64": found.fp64}
    rates |= {"fp64 by int8": found.int8} if found.int8 else {}
    columns = f"{found.column:.3g} us a column of a panel"
    columns += f" ({found.own_column:.3g} in our own kernels)" if found.own_column else ""
    show()
    show_pairs([
        ("device", tuned.kind),
        ("products", f"{', '.join(f'{name} {rate:.3g}' for name, rate in rates.items())} TFLOP/s"),
        ("memory", f"{found.bandwidth:.4g} GB/s"),
        ("fixed costs", f"{columns}, {found.latency:.0f} us an iteration"),
        ("races", f"whole solves of order {tuned.order}"),
        *((name, f"{getattr(found, name)} ({_outcome(races.get(name))})") for name in tuned.settings),
    ])  # fmt: skip


def _outcome(race: alternatives.Race | None) -> str:
    if race is None:
        return "as before; not raced"
    times = [f"{value}: {seconds:.3g} s" for value, seconds in sorted(race.seconds.items())]
    return ", ".join(times + [f"{value}: {failure}" for value, failure in race.failures.items()])


def _show_payoff(tuned: Tuned) -> None:
    found = tuned.comparisons
    show(f"\nGaussian systems on {tuned.kind}; median seconds")
    rows = []
    for each in found:
        figures = f"{each.seconds:.3g}", f"{each.fp64_seconds:.3g}", f"{each.speedup:.2f}"
        rows.append([str(each.order), " -> ".join(each.formats), *figures])
    show_table(["order", "factors", "tcsolve.solve", tuned.peer, "speedup"], rows)
    last = found[-1]
    if last.spread > _UNSTEADY:
        show_warning(
            f"the times varied by {last.spread:.0%}; if the device was in use, tune again when it is idle"
        )
    if order := payoff.pays_from(found):
        show(f"\ntcsolve pays from order {order}. At {last.order} it is {last.speedup:.2f} times as fast.")
    else:
        show(f"\ntcsolve does not pay up to order {last.order}, the largest that time and memory allowed.")
