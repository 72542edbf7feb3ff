"""A stage's step as a program, with nothing run."""

import jax


def traced_step(programs):
    def step(model, carry, batch):
        return programs.stage.step(model, carry, (batch,), None)

    with jax.set_mesh(programs.mesh):
        return jax.jit(step).trace(programs.model, programs.carry, programs.batches.abstract)
