"""What the cost model makes of a formula."""

import pytest

from tcsolve.device.profile import TABLE, for_host
from tcsolve.driver.cost import Cost
from tcsolve.factors.cholesky import Cholesky
from tcsolve.factors.lu import LU
from tcsolve.precision import FP16, FP32, FP64


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize("method", [LU, Cholesky])
def test_a_large_formula_starts_in_fp32(cores, method):
    cost = Cost(for_host(cores), (8000, 8000), method=method, is_formula=True)
    assert cost.ladders(False, FP64)[0] == [FP32, FP64]


def test_fp16_is_the_last_resort_at_any_order():
    assert Cost(TABLE["h100"], (190_000, 190_000), is_formula=True).ladders(True, FP64)[-1][0] is FP16


def test_evaluations_count_against_iterations():
    stored = Cost(TABLE["h100"], (65536, 65536))
    formats = [cost.ladders(True, FP64)[0][0].name for cost in (stored, stored._replace(is_formula=True))]
    assert formats == ["fp16", "fp16x3"]
