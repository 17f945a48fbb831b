"""What the cost model makes "auto" choose."""

import pytest

from tcsolve.device.profile import TABLE, for_gpu
from tcsolve.driver.cost import Cost
from tcsolve.factors.lu import UnpivotedLU
from tcsolve.precision import FP32, FP64


def first(row, n, native=FP64, **facts):
    return Cost(TABLE[row], (n, n), **facts).ladders(row != "cpu", native)[0][0].name


@pytest.mark.parametrize("row", [name for name in TABLE if name != "cpu"])
def test_large_systems_start_on_tensor_cores_and_small_ones_do_not(row):
    assert (first(row, 16384), first(row, 32768, is_dominant=True, method=UnpivotedLU), first(row, 300)) == (
        "fp16x3",
        "fp16",
        "fp64",
    )


def test_one_product_wins_on_any_matrix_once_its_iterations_cost_less_than_two_more():
    assert (first("a100", 32768), first("a100", 65536)) == ("fp16x3", "fp16")
    assert first("a100", 65536, is_streamed=True) != "fp16"


def test_columns_and_the_device_move_the_crossover():
    assert (first("cpu", 300), first("cpu", 4000), first("cpu", 4000, columns=400)) == (
        "fp64",
        "fp32",
        "fp64",
    )
    assert (first("h100", 700), first("h100", 6000)) == ("fp64", "fp16x3")
    assert first("cpu", 4000, FP32, columns=400) == "fp32"


@pytest.mark.parametrize(
    ("card", "row"),
    [
        ((70, 80, 2, "V100"), "v100"),
        ((75, 40, 32, "T4"), "t4"),
        ((80, 108, 2, "A100"), "a100"),
        ((80, 14, 2, "A100 MIG 1g.5gb"), "a100-mig"),
        ((89, 58, 64, "L4"), "l4"),
        ((89, 142, 64, "L40S"), "l40"),
        ((90, 132, 2, "H100"), "h100"),
        ((120, 188, 64, "RTX PRO 6000"), "l40"),
        ((130, 200, 2, "a later card with full FP64"), "h100"),
    ],
)
def test_each_card_finds_its_row(card, row):
    assert for_gpu(*card) == TABLE[row]


@pytest.mark.parametrize("card", [(90, 78, 64, "H20"), (103, 160, 64, "B300")])
def test_a_data_center_chip_with_few_fp64_units_turns_to_tensor_cores_early(card):
    profile = for_gpu(*card)
    assert (profile.fp16, profile.bandwidth) == (TABLE["h100"].fp16, TABLE["h100"].bandwidth)
    assert 0.5 < profile.fp64 < 2
    assert Cost(profile, (6000, 6000)).ladders(True, FP64)[0][0].name == "fp16x3"
