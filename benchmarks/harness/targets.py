"""The speed that tcsolve aims for on a GPU, and how a run compares."""

import statistics

from harness.comparison import AUTO
from harness.gpu_peers import FP64_CHOLESKY, FP64_SOLVE, REFINING
from harness.output import Row

ORDER = 32768
_EASY = {("h100", 8192): 4.7, ("h100", ORDER): 5.2, ("a100", ORDER): 7.5}
# Speed over the FP64 solve, by problem and matrix, and then by GPU and order.
OVER_FP64 = {
    ("solve", "dominant"): _EASY,
    ("solve", "helmholtz"): _EASY,
    ("solve", "eigenvalues"): _EASY,
    ("solve", "gaussian"): {("h100", 8192): 3.7, ("h100", ORDER): 2.8, ("a100", ORDER): 3.5},
    ("pos", "definite"): {("h100", ORDER): 3.3, ("a100", ORDER): 4.8},
}
# The matrices on which "auto" is compared with cuSOLVER's refinement solvers.
MATRICES = (*(matrix for problem, matrix in OVER_FP64 if problem == "solve"), "geometric-1e5")
ANSWERED = 1e-8  # a peer with a larger backward error has not solved the system


def _line(name: str, n: int, ratio: float | None, target: float | None) -> Row:
    met = None if ratio is None or target is None else ratio >= target
    return {"name": name, "n": n, "ratio": ratio, "target": target, "met": met}


def targets(results: list[Row], card: str) -> list[Row]:
    """Return the speed of "auto" over its peers'. Most targets hold only on the GPUs of `OVER_FP64`."""
    rows = [row for row in results if row["problem"] != "lstsq" and row["backward_error"] <= ANSWERED]
    seconds = {(row["n"], row["matrix"], row["solver"]): row["seconds"] for row in rows}
    ours = [row for row in rows if row["solver"] == AUTO]
    if not ours:
        return []

    def ratio(n: int, matrix: str, *peers: str) -> float | None:
        times = [seconds[n, matrix, peer] for peer in peers if (n, matrix, peer) in seconds]
        return min(times) / seconds[n, matrix, AUTO] if times and (n, matrix, AUTO) in seconds else None

    n = ORDER if any(row["n"] == ORDER for row in ours) else max(row["n"] for row in ours)
    chip = next((key for key in _EASY if key[0] in card.lower() and "MIG" not in card and key[1] == n), None)
    peers = {"solve": FP64_SOLVE, "pos": FP64_CHOLESKY}
    best = [ratio(n, matrix, *REFINING) for matrix in MATRICES]
    mean = None if None in best else statistics.geometric_mean(best)
    lines = [
        *(
            _line(f"{peers[problem]}, {matrix}", n, ratio(n, matrix, peers[problem]), target.get(chip))
            for (problem, matrix), target in OVER_FP64.items()
        ),
        *(
            _line(f"cuSOLVER's best refinement, {matrix}", n, value, chip and 1.0)
            for matrix, value in zip(MATRICES, best, strict=True)
        ),
        _line("cuSOLVER's best refinement, geometric mean", n, mean, chip and 1.5),
    ]
    direct = [row for row in ours if row["speedup"] and ">" not in row.get("precision", "")]
    if direct:
        worst = min(direct, key=lambda row: row["speedup"])
        name = f"{peers[worst['problem']]}, worst case without a climb ({worst['matrix']})"
        lines.append(_line(name, worst["n"], worst["speedup"], 1 / 1.1))
    return lines
