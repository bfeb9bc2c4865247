"""Ridge regression, with its penalty selected by generalised cross-validation."""

import numpy as np


class RidgeSolver:
    """Solves for any targets and penalties with one eigendecomposition of `gram`, which is X'X."""

    def __init__(self, gram: np.ndarray, row_count: int, min_eigenvalue: float = -np.inf) -> None:
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        in_range = eigenvalues > min_eigenvalue
        self.eigenvalues, self.eigenvectors = eigenvalues[in_range], eigenvectors[:, in_range]
        self.row_count = row_count

    def fit(
        self, cross_products: np.ndarray, sum_of_squares: float, penalties: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the weights and the best penalty, from X'Y and the sum of Y's squared values."""
        moments = self.eigenvectors.T @ cross_products
        penalized = self.eigenvalues + penalties[:, None]
        explained = (2 * penalized - self.eigenvalues) / penalized**2 @ (moments**2).sum(1, float)
        degrees_of_freedom = self.row_count - (self.eigenvalues / penalized).sum(1)
        penalty = float(penalties[np.argmin((sum_of_squares - explained) / degrees_of_freedom**2)])
        weights = self.eigenvectors @ (moments / (self.eigenvalues + penalty)[:, None])
        return weights.astype(np.float32), penalty
