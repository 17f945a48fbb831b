"""Start MPI processes that run panel_scenarios.py."""

from functools import partial

import jobs
import pytest
from processes import first_gpus
from support import needs_shared

pytestmark = pytest.mark.ranks
launch = partial(jobs.launch, script="panel_scenarios.py")


@pytest.mark.parametrize("ranks", [4, 6])
def test_matrices_that_defeat_a_local_search(ranks):
    launch(ranks, "cpu", "hard_pivots")


def test_what_travels():
    launch(
        4,
        "cpu",
        "easy_pivots",
        "compounding_multipliers",
        "nothing_is_gathered",
        "a_failure_in_a_substitution",
    )


@needs_shared
def test_public_matrices():
    launch(4, "cpu", "public_pivots")


@pytest.mark.gpu
def test_four_gpus():
    pytest.importorskip("gpusim")
    launch(4, "cuda", "sent_bytes", "no_pivots", "windows", **first_gpus(4))
