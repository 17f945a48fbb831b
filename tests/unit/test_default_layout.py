"""The default process grid and block size. The benchmarks' tests compare them with the cost model."""

import pytest

from tcsolve.mpi.geometry import default_block, default_grid


@pytest.mark.parametrize(
    ("ranks", "is_one_node", "grid"),
    [
        (8, True, (1, 8)),
        (8, False, (2, 4)),
        (64, True, (8, 8)),
        (1120, False, (32, 35)),
    ],
)
def test_a_square_matrix_gets_one_row_on_a_small_node_and_otherwise_the_squarest_grid(
    ranks, is_one_node, grid
):
    assert default_grid((9999, 9999), ranks, is_one_node) == grid


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (3, 0), (5000, 8), (8, 5000), (500, 500), (90_000, 9000)])
@pytest.mark.parametrize("ranks", [1, 4, 7])
def test_every_shape_is_spread_evenly_and_no_qr_gathers_a_panel(shape, ranks):
    p, q = default_grid(shape, ranks, is_one_node=False)
    block = default_block(shape, (p, q), 256)
    assert p * q == ranks and 1 <= block <= min(256, max(16, min(shape[0] / p, shape[1] / q) / 8))
    if shape[0] != shape[1]:
        assert (p if shape[0] > shape[1] else q) == 1 and block <= max(1, -(-min(shape) // ranks))
