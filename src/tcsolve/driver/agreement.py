"""The ranks' arguments, compared before a matrix is factored."""

from dataclasses import replace

from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.problem import Problem


def agree_on_problem(a: Matrix, problem: Problem) -> Problem:
    """Return the problem as a grid solves it, once every rank is known to have the same."""
    m, n = a.shape
    layout = f"{m} x {n} {a.dtype}, grid {a.rows.ranks} x {a.columns.ranks}, block {a.rows.block}"
    kind = "least squares (lstsq)" if problem.is_least_squares else "a square system (solve or factorize)"
    require_agreement(
        a.comm,
        call="solve, lstsq or factorize",
        matrix=f"{a.name} ({layout})",
        problem=kind,
        **problem.settings.collective(),
        assume_a=problem.structure,
        check_finite=problem.check_finite,
        cond=problem.cond,
        solves=problem.solves,
        b=f"{problem.columns} column(s) for an x in {problem.dtype} (factorize counts as one)",
    )
    if problem.structure and problem.structure.cheap:  # a grid has dense factorizations alone
        problem = problem._replace(structure=replace(problem.structure, kind="general"))
    return problem._replace(settings=replace(problem.settings, progress=False)) if a.comm.rank else problem
