import pytest
import torch

from torchsde_degenerate._guides.kalman import backward_information, marginals


@pytest.mark.parametrize("groups", [1, 200])
@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("nodes, n", [(2, 1), (6, 2), (11, 2), (9, 3), (4, 5)])
def test_the_smoother_conditions_the_joint_gaussian(groups, nodes, n, is_compiled):
    A, b, root, eta, H = (torch.randn(nodes, groups, n, size).double() for size in (n, 1, 1, 1, 1))
    A[0], C, J = 0, root @ root.mT, H @ H.mT
    with torch.set_grad_enabled(not is_compiled):
        mean, covariance, _ = marginals(A, b, C, *backward_information(A[1:], b[1:], C[1:], eta, J)[:2])

    carry = torch.linalg.inv(torch.eye(nodes * n) - torch.block_diag(*A[:, 0]).roll(-n, 1))
    prior = carry @ torch.block_diag(*C[:, 0]) @ carry.T
    shrink = torch.linalg.inv(torch.eye(nodes * n) + prior @ torch.block_diag(*J[:, 0]))
    assert torch.allclose(
        mean[:, 0].flatten(), shrink @ (carry @ b[:, 0].flatten() + prior @ eta[:, 0].flatten())
    )
    assert torch.allclose(covariance[:, 0].diagonal(0, 1, 2).flatten(), (shrink @ prior).diagonal())
