"""Traces a stage's step without running it."""

import jax
import jax.extend


def traced_step(programs):
    batches = (programs.batches.abstract,) * (1 + programs.stage.lookahead)
    with jax.set_mesh(programs.mesh):
        return jax.jit(programs.stage.step).trace(programs.model, programs.carry, batches, None)


def equations(jaxpr):
    """Yields a jaxpr's equations, and those of every jaxpr inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
