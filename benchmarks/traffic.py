"""The bytes and messages of each rank in an LU, and the time on A100s by a model that reproduces them.

Run it on 16 ranks for the counts; they may share cores, since nothing is timed. The ranks are CPUs that
emulate FP16, and send what GPUs would. On one rank it gives the model's figures alone.
"""

import argparse
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from harness import output, ranks
from harness.arguments import parser_for, positive
from harness.grid_cost import Cluster, GridCost, default_layout, fastest_layout
from harness.output import Row
from threadpoolctl import threadpool_limits

import tcsolve
from tcsolve import mpi
from tcsolve.device import CPU
from tcsolve.device.profile import TABLE, for_host
from tcsolve.mpi.guard.votes import Votes
from tcsolve.mpi.transports import Transport

GRIDS = [(1, 4), (2, 2), (4, 1), (2, 3), (2, 4), (3, 3), (3, 4), (1, 16), (4, 4)]
ORDERS = {8: 200_000, 16: 280_000, 128: 800_000, 1120: 2_400_000}  # A and its factors take 60 GB of each GPU
A100, GPUS_PER_NODE = TABLE["a100"], 8
# The clusters on which the default layout is judged: (ranks, ranks per node), and orders n/√ranks.
CLUSTERS = {
    "a100": ([(2, 8), (4, 8), (8, 8), (8, 4), (16, 16), (16, 8), (32, 8), (128, 8)], [3500, 17_500, 70_000]),
    "cpu": ([(2, 64), (4, 64), (8, 64), (16, 64), (64, 64), (64, 32), (256, 64)], [1000, 3000, 10_000]),
}

_COUNTS = [
    ("grid", "grid", ""),
    ("sent in all / n^2", "sent_over_n2", ".2f"),
    ("a rank receives / n^2", "received_over_n2", ".3f"),
    ("model", "modelled_over_n2", ".3f"),
    ("the busiest", "most_over_n2", ".3f"),
    ("messages", "messages", ".0f"),
    ("model", "modelled_messages", ".0f"),
    ("votes", "votes", ""),
    ("votes in a preconditioner solve", "votes_in_solve", ""),
]
_PARTS = "update", "panels", "block rows", "waiting for panels", "waiting for block rows"
_TIMES = [
    ("pattern", "pattern", ""),
    ("GPUs", "gpus", ""),
    ("n", "n", ""),
    ("grid", "grid", ""),
    ("block", "block", ""),
    ("seconds", "seconds", ".1f"),
    ("of the products' rate", "efficiency", ".0%"),
    *((part, f"parts.{part}", ".2f") for part in _PARTS),
    ("an iteration", "iteration", ".2f"),
]
_LAYOUTS = [
    ("device", "device", ""),
    ("ranks", "ranks", ""),
    ("nodes", "nodes", ""),
    ("n", "n", ""),
    ("default", "default", ""),
    ("fastest", "fastest", ""),
    ("ratio of times", "ratio", ".2f"),
]


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Count this rank's traffic. A broadcast is sent once, and received by every other member."""
    counts: Counter[str] = Counter()
    exchange, broadcast, start = Transport.exchange, Transport.broadcast, Votes.start

    def enter(sent: list[Any], received: list[Any]) -> None:
        counts["sent"] += sum(array.nbytes for array in sent)
        counts["received"] += sum(array.nbytes for array in received)
        counts["messages"] += len(received)

    def counted_exchange(self: Transport, sends: Any, receives: Any) -> Any:
        enter([array for _, array in sends], [array for _, array in receives])
        return exchange(self, sends, receives)

    def counted_broadcast(self: Transport, shared: Any, scope: Any) -> Any:
        own = self._scopes[scope].rank
        enter([a for root, a in shared if root == own], [a for root, a in shared if root != own])
        return broadcast(self, shared, scope)

    def counted_vote(*arguments: Any) -> None:
        counts["votes"] += 1
        start(*arguments)

    with (
        mock.patch.multiple(Transport, exchange=counted_exchange, broadcast=counted_broadcast),
        mock.patch.object(Votes, "start", counted_vote),
    ):
        yield counts


def count(comm: Any, grid: tuple[int, int], n: int, block: int) -> Row:
    """Factor a Gaussian matrix in FP16."""
    whole = np.random.default_rng(0).standard_normal((n, n)) if comm.rank == 0 else None
    a = mpi.distribute(whole, comm, grid, block)
    with counting() as factoring:
        solver = tcsolve.factorize(a, precision="fp16", device="cpu")
    with counting() as solving:
        solver.aspreconditioner() @ np.ones(n)
    sent, received, messages = (comm.allgather(factoring[key]) for key in ("sent", "received", "messages"))
    size, modelled_messages = GridCost(Cluster.of_gpus([0] * comm.size, A100), n, grid, block).traffic()
    return {
        "grid": "{}x{}".format(*grid),
        "n": n,
        "block": block,
        "ranks": {"sent_bytes": sent, "received_bytes": received, "received_messages": messages},
        "sent_over_n2": sum(sent) / n**2,
        "received_over_n2": np.mean(received) / n**2,
        "modelled_over_n2": size / n**2,
        "most_over_n2": max(received) / n**2,
        "messages": np.mean(messages),
        "modelled_messages": modelled_messages,
        "votes": factoring["votes"],
        "votes_in_solve": solving["votes"],
    }


def predict(gpus: int, n: int, searches: bool) -> Row:
    """Model an FP16 factorization on DGX nodes, with the default grid and block size."""
    cluster = Cluster.of_gpus([rank // GPUS_PER_NODE for rank in range(gpus)], A100)
    cost = default_layout(cluster, n, searches)
    parts = cost.factorization()
    return {
        "pattern": "tcsolve" if searches else "unpivoted",
        "gpus": gpus,
        "n": n,
        "grid": "{}x{}".format(*cost.grid),
        "block": cost.block,
        "seconds": sum(parts.values()),
        "efficiency": 2 / 3 * n**3 / (gpus * A100.fp16 * 1e12) / sum(parts.values()),
        "parts": parts,
        "iteration": cost.iteration(),
    }


def compare_layouts() -> Iterator[Row]:
    """Yield the modelled time of a solve with the default layout, over that with the fastest layout."""
    for device, (clusters, orders) in CLUSTERS.items():
        for (size, per_node), order in itertools.product(clusters, orders):
            nodes, n = [rank // per_node for rank in range(size)], round(order * size**0.5)
            cluster = Cluster.of_cpus(nodes, for_host(1)) if device == "cpu" else Cluster.of_gpus(nodes, A100)
            default, fastest = default_layout(cluster, n), fastest_layout(cluster, n)
            yield {
                "device": device,
                "ranks": size,
                "nodes": len(set(nodes)),
                "n": n,
                "default": "{}x{}, block {}".format(*default.grid, default.block),
                "fastest": "{}x{}, block {}".format(*fastest.grid, fastest.block),
                "ratio": default.total() / fastest.total(),
            }


def parse() -> argparse.Namespace:
    parser = parser_for(__doc__, repeats=None)
    parser.add_argument("--size", type=positive, default=2048, help="the order for the counts (%(default)s)")
    parser.add_argument("--block", type=positive, default=32, help="and their block (%(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse()
    with ranks.job("cpu") as (world, _), threadpool_limits(1):
        counts = []
        for p, q in (grid for grid in GRIDS if grid[0] * grid[1] <= world.size):
            comm = world.Split(world.rank < p * q)
            if world.rank < p * q:
                counts.append(count(comm, (p, q), arguments.size, arguments.block))
            ranks.rest(world)
        if world.rank:
            return
    if counts:
        title = f"Counted for a Gaussian matrix of order {arguments.size}, with blocks of {arguments.block}"
        output.print_table(title, _COUNTS, counts)
    times = [predict(gpus, n, searches) for gpus, n in ORDERS.items() for searches in (True, False)]
    output.print_table(
        "A MODEL of FP16 factorizations on A100s, in which every local search passes", _TIMES, times
    )
    layouts = list(compare_layouts())
    output.print_table("The same MODEL: the default layout beside the fastest", _LAYOUTS, layouts)
    output.save(arguments.json, output.machine(CPU), results=counts, model=times, layouts=layouts)


if __name__ == "__main__":
    main()
