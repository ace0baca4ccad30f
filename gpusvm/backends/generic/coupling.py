"""Pairwise coupling of class probabilities, in array-API code."""

from __future__ import annotations

from ..protocol import Array, Backend


def couple(pairwise: Array, backend: Backend) -> Array:
    """Minimise p'Qp over probability vectors p (Wu, Lin and Weng, 2004, their second method).

    ``pairwise[i, j, row]`` is the probability of class i against class j; the result has shape
    (classes, rows). The order of updates and each row's stopping rule are LIBSVM's, so a model
    gives the probabilities here that it gives there.
    """
    xp, k = backend.xp, pairwise.shape[0]
    diagonal = xp.sum(pairwise * pairwise, axis=0)
    identity = xp.eye(k, dtype=pairwise.dtype, device=backend.device)[:, :, None]
    Q = identity * diagonal - pairwise * xp.permute_dims(pairwise, (1, 0, 2))
    p = xp.full_like(diagonal, 1 / k)
    Qp = xp.sum(Q, axis=0) / k
    for _ in range(max(100, k)):
        pQp = xp.sum(p * Qp, axis=0)
        running = xp.max(abs(Qp - pQp), axis=0) >= 0.005 / k
        if not xp.any(running):
            break
        rate = xp.astype(running, p.dtype) / diagonal
        # Within a sweep p sums to `total`, not to one, which saves rescaling at every step.
        total, steps = xp.ones_like(pQp), []
        for t in range(k):
            before = Qp[t, :]
            step = (pQp / total - before) * rate[t, :]
            Qp = Qp + step * Q[t, :, :]
            pQp = pQp + step * (before + Qp[t, :])
            total = total + step
            steps.append(step)
        p, Qp = (p + xp.stack(steps)) / total, Qp / total
    return p
