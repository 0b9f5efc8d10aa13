"""Bias correction (Van Leemput et al. 1999, IEEE TMI 18:885) and intensity standardisation.

Log intensities are modelled as a mixture of tissue classes plus a smooth polynomial, and both are
fitted by expectation maximisation. No template is used, so the method works for any contrast and
cannot introduce normal anatomy into the image.

The polynomial is cubic, because a higher degree begins to flatten anatomy.
"""

import numpy as np
from numpy.polynomial.legendre import legvander

from bids_xai.space.grid import compute_bounding_box

SAMPLE_COUNT = 12_000
CLASS_COUNT = 3
# Fit low degrees first: the classes are separable only after most of a strong field is removed.
POLYNOMIAL_DEGREES = (1, 2, 3)
ITERATION_COUNT = 12
MIN_VARIANCE = 0.02**2
PERCENTILES = (0.2, 99.8)
"""The limits of the standardisation of Nigri et al. 2020."""


def estimate_bias_field(voxels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Estimate the multiplicative bias field of a volume.

    Args:
        voxels: The 3D intensities.
        mask: The boolean brain mask within which the field is fitted.

    Returns:
        The smooth field by which to divide `voxels`. It is about 1 inside `mask`.
    """
    box = compute_bounding_box(mask)
    valid_mask = mask[box] & (voxels[box] > 0)
    voxel_count = int(np.count_nonzero(valid_mask))
    if voxel_count < 1000:
        return np.ones_like(voxels, np.float32)
    indices = _sample_lattice(valid_mask, voxel_count)
    axes = [
        legvander(
            np.interp(np.arange(size), (axis_slice.start, axis_slice.stop - 1), (-1, 1)),
            POLYNOMIAL_DEGREES[-1],
        )
        for size, axis_slice in zip(mask.shape, box, strict=True)
    ]
    x, y, z = (
        axis[axis_slice][axis_indices]
        for axis, axis_slice, axis_indices in zip(axes, box, indices, strict=True)
    )
    basis = np.einsum("ni,nj,nk->nijk", x, y, z)
    coefficients = _fit_log_field(np.log(voxels[box][indices], dtype=float), basis)

    fitted = np.tensordot(basis, coefficients, 3)
    coefficients[0, 0, 0] -= fitted.mean()
    factors = [array.astype(np.float32) for array in (coefficients, *axes)]
    field = np.einsum("ijk,xi,yj,zk->zyx", *factors, optimize=True).T
    # Clip the polynomial, which diverges outside the sampled region.
    np.clip(field, *(np.array([fitted.min() - 0.1, fitted.max() + 0.1]) - fitted.mean()), out=field)
    return np.exp(field, out=field)


def _sample_lattice(valid_mask: np.ndarray, voxel_count: int) -> tuple[np.ndarray, ...]:
    """Return the indices of about SAMPLE_COUNT voxels of `valid_mask` on a regular lattice."""
    step = max(round((voxel_count / SAMPLE_COUNT) ** (1 / 3)), 1)
    return tuple(indices * step for indices in np.nonzero(valid_mask[::step, ::step, ::step]))


def _fit_log_field(log_intensities: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Fit the log field's coefficients (i, j, k) from the per-sample `basis` (n, i, j, k)."""
    term_degrees = np.indices(basis.shape[1:]).sum(0)
    coefficients = np.zeros(term_degrees.shape)
    corrected = log_intensities
    membership = np.eye(CLASS_COUNT)[
        :, log_intensities.argsort().argsort() * CLASS_COUNT // len(log_intensities)
    ]
    for degree in POLYNOMIAL_DEGREES:
        terms = term_degrees <= degree
        design = np.ascontiguousarray(basis[:, terms].T)
        for _ in range(ITERATION_COUNT):
            membership, means, variances = update_classes(corrected, membership)
            # Low-variance classes, such as white matter, get the highest weight.
            weights = (1 / variances) @ membership
            expected = (means / variances) @ membership / weights
            weighted = design * weights
            solution = np.linalg.lstsq(
                weighted @ design.T, weighted @ (log_intensities - expected)
            )[0]
            corrected = log_intensities - solution @ design
        coefficients[terms] = solution
    return coefficients


def update_classes(
    values: np.ndarray, membership: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run one EM iteration of a Gaussian mixture on `values` (n,).

    Returns:
        The updated `membership` (classes, n), and the mean and variance of each class.
    """
    sizes = membership.sum(1) + 1e-9
    means = membership @ values / sizes
    squared_errors = (values - means[:, None]) ** 2
    variances = (membership * squared_errors).sum(1) / sizes + MIN_VARIANCE
    scores = np.log(sizes / np.sqrt(variances))[:, None] - squared_errors / (2 * variances[:, None])
    likelihoods = np.exp(scores - scores.max(0))
    return likelihoods / likelihoods.sum(0), means, variances


def standardise_intensities(voxels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scale `voxels` so that PERCENTILES within `mask` map to 0 and 1; zero outside `mask`."""
    result = np.zeros(voxels.shape, np.float32, order="F")
    # Transposing iterates over a Fortran-ordered NIfTI array in memory order.
    values = voxels.T[mask.T]
    if values.size:
        low, high = np.percentile(values, PERCENTILES)
        if high > low:
            result.T[mask.T] = np.clip((values - low) / (high - low), 0, 1)
    return result
