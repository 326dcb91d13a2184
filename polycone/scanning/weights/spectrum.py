"""Linear algebra for the scan, on Gram matrices of which only the upper triangle is stored."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, eigh, lapack, qr

_Eigenpairs = tuple[np.ndarray, np.ndarray]
_KRYLOV_STEPS = 5  # only isolated eigenvalues matter, and they converge first
_MIN_OVERLAP = 0.3  # the fraction of one subspace that lies in another, beyond chance
_RIDGE = 2e-4  # keeps a singular matrix positive definite in float32


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left @ right` from scipy's BLAS. numpy bundles a second BLAS, whose idle threads contend for cores."""
    trans_a, trans_b = not left.flags.f_contiguous, not right.flags.f_contiguous
    left, right = left.T if trans_a else left, right.T if trans_b else right
    return blas.sgemm(1.0, left, right, trans_a=trans_a, trans_b=trans_b)


def orthonormalise(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the columns of `matrix`."""
    return qr(matrix, mode="economic", check_finite=False)[0]


def allocate_gram(width: int) -> np.ndarray:
    """Return a zeroed, column-major float32 matrix of shape (`width`, `width`)."""
    return np.zeros((width, width), dtype=np.float32, order="F")


def accumulate_gram(gram: np.ndarray, matrix: np.ndarray, weight: float) -> None:
    """Add `weight` × `matrix`·`matrix`ᵀ to the upper triangle of `gram`, at half the cost of a general product."""
    transpose = not matrix.flags.f_contiguous
    blas.ssyrk(weight, matrix.T if transpose else matrix, beta=1.0, c=gram, trans=transpose, overwrite_c=True)


def compute_top_eigenpairs(apply: Callable[[np.ndarray], np.ndarray], width: int, count: int) -> _Eigenpairs:
    """Return the `count` largest eigenvalues, descending, and their eigenvectors, by block Krylov iteration.

    `apply` multiplies a block of column vectors by the symmetric matrix, whose dimension is `width`.
    """
    is_dense = count * (_KRYLOV_STEPS + 1) >= width
    start = np.eye(width) if is_dense else np.random.default_rng(0).standard_normal((width, count))
    basis = orthonormalise(start.astype(np.float32))
    image = block = apply(basis)
    for _ in range(0 if is_dense else _KRYLOV_STEPS - 1):
        for _ in range(2):  # one reorthogonalisation is insufficient in float32
            block = orthonormalise(block - matmul(basis, matmul(basis.T, block)))
        basis, block = np.hstack([basis, block]), apply(block)
        image = np.hstack([image, block])
    values, vectors = eigh(matmul(basis.T, image), check_finite=False, driver="evd")
    return values[::-1][:count], matmul(basis, vectors[:, ::-1][:, :count])


def subspaces_overlap(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Return whether the orthonormal bases `first` and `second` overlap far more than chance; False if one is None."""
    if first is None or second is None:
        return False
    ranks = first.shape[1], second.shape[1]
    chance = max(ranks) / len(first)
    return float(((first.T @ second) ** 2).sum()) / min(ranks) > chance + _MIN_OVERLAP * (1 - chance)


def compute_lowest_eigenpairs(gram: np.ndarray, count: int) -> _Eigenpairs:
    """Return the `count` smallest eigenvalues, ascending, and the eigenvectors of `gram`, which is overwritten.

    Raises:
        LinAlgError: `gram`, which must have a unit diagonal, is not positive definite.
    """
    gram[np.diag_indices_from(gram)] += _RIDGE
    factor, failed = lapack.spotrf(gram, overwrite_a=True, clean=False)
    if failed:
        raise np.linalg.LinAlgError("the Gram matrix is not positive definite")
    values, vectors = compute_top_eigenpairs(lambda block: lapack.spotrs(factor, block)[0], len(gram), count)
    return 1 / values, vectors
