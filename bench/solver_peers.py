"""The fastest other solvers. Each function returns ``solve(iterations)``, with its set-up done."""

import numpy as np
from scipy import ndimage

# The best steps found for Poisson deblurring at a peak of 30 counts.
PRIMAL, BLUR_DUAL, TV_DUAL = 3.0, 0.3, 0.041


def prox_tv(y, weight, method):
    import prox_tv

    return lambda iterations: prox_tv.tv1_2d(y, weight, 1, iterations, method)


def scico(counts, profile, weight):
    """Primal-dual on SCICO's operators, the whole loop jitted, with a separable blur."""
    import jax
    import jax.numpy as jnp
    from scico import linop

    def blur_along(x, axis):
        padded = jnp.pad(x, [(len(profile) // 2,) * 2 if a == axis else (0, 0) for a in (0, 1)])
        shifts = (
            jax.lax.slice_in_dim(padded, i, i + x.shape[axis], 1, axis) for i in range(len(profile))
        )
        return sum(float(tap) * shifted for tap, shifted in zip(profile, shifts, strict=True))

    def blur_both(x):
        return blur_along(jax.lax.optimization_barrier(blur_along(x, 0)), 1)

    blur = linop.LinearOperator(counts.shape, eval_fn=blur_both, adj_fn=blur_both)
    differences = linop.FiniteDifference(counts.shape, append=0)
    y = jnp.asarray(counts, jnp.float32)

    def step(_, state):
        x, ahead, u, v = state
        u = u + BLUR_DUAL * blur(ahead)
        u = (1 + u - jnp.sqrt((u - 1) ** 2 + 4 * BLUR_DUAL * y)) / 2
        v = jnp.clip(v + TV_DUAL * differences(ahead), -weight, weight)
        new = jnp.maximum(x - PRIMAL * (blur.adj(u) + differences.adj(v)), 0)
        return new, 2 * new - x, u, v

    start = y, y, 0 * y, 0 * differences(y)
    loop = jax.jit(lambda iterations: jax.lax.fori_loop(0, iterations, step, start)[0])
    loop(1)
    return lambda iterations: np.asarray(loop(iterations), float)


def odl(counts, profile, weight):
    """ODL's PDHG. It has one dual step, so the gradient is scaled to give it the other."""
    import odl

    space = odl.uniform_discr([0, 0], counts.shape, counts.shape)

    class Blur(odl.Operator):
        def _call(self, x):
            rows = ndimage.convolve1d(x.asarray(), profile, 0, mode="constant")
            return ndimage.convolve1d(rows, profile, 1, mode="constant")

        adjoint = property(lambda self: self)

    scale, terms = np.sqrt(TV_DUAL / BLUR_DUAL), odl.functionals
    gradient = odl.Gradient(space, pad_mode="symmetric")
    both = odl.BroadcastOperator(Blur(space, space, linear=True), scale * gradient)
    fit = terms.KullbackLeibler(space, space.element(counts.astype(float)))
    total = terms.SeparableSum(fit, weight / scale * terms.L1Norm(gradient.range))

    def solve(iterations):
        x = space.element(counts.astype(float))
        odl.solvers.pdhg(
            x, terms.IndicatorNonnegativity(space), total, both, iterations, PRIMAL, BLUR_DUAL
        )
        return x.asarray()

    return solve


def cvxpy(counts, trials, weight):
    """Binomial TV by Clarabel, stopped at a like gap. It takes no count of iterations."""
    import cvxpy as cp

    def solve():
        p = cp.Variable(counts.shape)
        seen = counts > 0
        fit = -counts[seen] @ cp.log(p[seen]) - cp.sum(cp.multiply(trials - counts, cp.log(1 - p)))
        variation = sum(cp.sum(cp.abs(cp.diff(p, axis=axis))) for axis in (0, 1))
        problem = cp.Problem(cp.Minimize(fit + weight * variation), [p >= 0])
        problem.solve(cp.CLARABEL, tol_gap_rel=2e-7, max_threads=1)
        return np.clip(p.value, 0, 1)

    return solve
