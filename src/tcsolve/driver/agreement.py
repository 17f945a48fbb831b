"""The ranks' arguments, compared before a matrix is factored."""

from dataclasses import replace

from tcsolve.matrix.comm import require_agreement
from tcsolve.matrix.dense import Matrix
from tcsolve.matrix.request import Request


def agree_on_problem(a: Matrix, request: Request) -> Request:
    """Return the request as a grid solves it, once every rank is known to have the same."""
    (m, n), problem = a.shape, request.problem
    layout = f"{m} x {n} {a.dtype}, grid {a.rows.ranks} x {a.columns.ranks}, block {a.rows.block}"
    kind = "least squares (lstsq)" if problem.is_least_squares else "a square system (solve or factorize)"
    require_agreement(
        a.comm,
        call="solve, lstsq or factorize",
        matrix=f"{a.name} ({layout})",
        problem=kind,
        **request.settings.collective(),
        assume_a=problem.structure,
        check_finite=request.check_finite,
        cond=request.cond,
        solves=problem.forecast and problem.forecast.declared,
        b=f"{request.columns} column(s) for an x in {request.dtype} (factorize counts as one)",
    )
    if problem.structure.cheap:  # a grid has dense factorizations alone
        request = request.with_structure(replace(problem.structure, kind="general"))
    return request._replace(settings=replace(request.settings, progress=False)) if a.comm.rank else request
