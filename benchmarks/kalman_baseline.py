"""Maximum likelihood by an extended Kalman filter in JAX, on the Euler chains of four series problems.

It runs in an environment of its own, without torch. It reads one request as JSON and prints the result as
JSON. `benchmarks.baseline` makes the calls.
"""

import json
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

jax.config.update("jax_enable_x64", True)


def epidemic(x, beta, gamma):
    """Like the others, gives the drift and the covariance of the noise."""
    flows, changes = (
        jnp.maximum(jnp.array([beta * x[0] * x[1] / 763, gamma * x[1]]), 0),
        jnp.array([[-1, 0], [1, -1]]),
    )
    return changes @ flows, changes * flows @ changes.T


def neuron(x, scale, slope, sigma):
    v, w = x
    return jnp.array([(v - w - v**3) / scale, slope * v - w + 0.8]), jnp.diag(jnp.array([0, sigma**2]))


def rate(x, kappa, mu, s):
    return kappa * (mu - x), jnp.diag(s**2 * jnp.maximum(x, 0))


def double_well(x, sigma, depth):
    return depth * x * (1 - x**2), sigma**2 * jnp.eye(1)


# Each model, with the coordinate that is observed.
MODELS = {
    "flu": (epidemic, 1),
    "fhn-series": (neuron, 0),
    "tbill": (rate, 0),
    "well-series": (double_well, 0),
}


def maximum(name, setting, y, starts, **_):
    (model, seen), h, (steps,) = MODELS[name], setting["h"], set(setting["steps"])
    x0, identity = jnp.array(setting["x0"], float), jnp.eye(len(setting["x0"]))

    def loss(logs):
        def step(belief, _):
            mean, cov = belief
            slope, noise = jax.jacfwd(model, has_aux=True)(mean, *jnp.exp(logs))
            move = identity + h * slope
            return (mean + h * model(mean, *jnp.exp(logs))[0], move @ cov @ move.T + h * noise), None

        def interval(belief, datum):
            mean, cov = jax.lax.scan(step, belief, length=steps)[0]
            # A count is taken for a Gaussian with the same mean and variance.
            noise = jnp.maximum(mean[seen], 0.01) if name == "flu" else (setting["noise_std"] or 0) ** 2
            miss, variance = datum - mean[seen], cov[seen, seen] + noise
            gain = cov[seen] / variance
            return (mean + gain * miss, cov - jnp.outer(gain, cov[seen])), miss**2 / variance + jnp.log(
                variance
            )

        return jax.lax.scan(interval, (x0, 0 * identity), jnp.array(y)[:, 0])[1].sum() / 2

    began, compiled = time.process_time(), jax.jit(jax.value_and_grad(loss))
    best = optimize.minimize(compiled, np.log(list(starts.values())), jac=True, method="L-BFGS-B").x
    information = optimize.approx_fprime(best, lambda logs: compiled(logs)[1], 1e-5)
    return {
        "values": np.exp(best).tolist(),
        "std_errors": (np.exp(best) * np.sqrt(np.diag(np.linalg.inv(information)))).tolist(),
        "cpu_seconds": time.process_time() - began,
    }


if __name__ == "__main__":
    print(json.dumps(maximum(**json.load(sys.stdin))))
