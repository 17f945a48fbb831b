"""Start MPI processes that run reuse_scenarios.py."""

import pytest
from jobs import launch
from processes import first_gpus

pytestmark = pytest.mark.ranks
SCRIPT = "reuse_scenarios.py"


def test_two_ranks():
    saving = "saving", "saving_fails_on_every_rank", "no_pickle_grows_with_the_matrix"
    launch(2, "cpu", "reuse", "formulas", "updates", "determinants", *saving, script=SCRIPT)


def test_four_ranks():
    launch(4, "cpu", "formulas", "determinants", "saving", "no_rank_holds_more_than_its_share", script=SCRIPT)


@pytest.mark.gpu
def test_two_gpus():
    launch(2, "cuda", "formulas", "updates", "determinants", "saving", script=SCRIPT, **first_gpus(2))
