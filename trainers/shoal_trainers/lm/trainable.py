"""Which parameters a stage trains: those that its mask allows and an active loss reaches."""

from functools import partial

import numpy as np

from shoal.errors import JobError
from shoal.job.spec import StageSpec
from shoal.kit.parameters import Trained, match_mask
from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.hf.names import layer_of, tensor_names
from shoal_trainers.lm.model.abstract import AbstractDecoder
from shoal_trainers.lm.roles import (
    FEED_FORWARD_ROLES,
    INDEXER_ROLES,
    NOT_HIDDEN_ROLES,
    Role,
    adapted_weight,
)


def trainable_parameters(
    spec: StageSpec, config: LmConfig, decoder: AbstractDecoder
) -> list[Trained]:
    """Returns the arrays that train, each with a mask over its layers and experts.

    With LoRA, the adapters train in the place of the main model.
    """
    losses = config.objective.loss_weights
    last_routed = int(max(np.flatnonzero(config.model.routed_layers), default=-1))

    def has_gradient(role: Role, name: str) -> bool:
        layer, uses_head = layer_of(name), config.objective.uses_head
        if (layer or 0) >= config.model.num_hidden_layers and "mtp" not in losses:
            return False  # the MTP modules do not run
        if role in INDEXER_ROLES:
            return "indexer" in losses
        if uses_head or "balance" not in losses:
            return uses_head
        # The balance loss alone reaches the last router, and what comes before it.
        if layer is None:
            return role is Role.EMBEDDING
        return layer < last_routed or (layer == last_routed and role not in FEED_FORWARD_ROLES)

    names = {
        path: tensor_names(path, role, config.model)
        for path, role in decoder.roles.items()
        if role is not Role.ROUTER_BIAS
        and (not config.model.lora or adapted_weight(path) or role in INDEXER_ROLES)
    }
    trained = []
    for path, allowed in match_mask(spec, names).items():
        role = decoder.roles[path]
        reached = np.vectorize(partial(has_gradient, role), otypes=[bool])(names[path])
        if (mask := np.asarray(allowed & reached)).any():
            # Clipped separately, the indexer's loss cannot change the main model's update.
            clip_group = "indexer" if role in INDEXER_ROLES else "main"
            shape, muon = decoder.shapes[path].shape, False if role in NOT_HIDDEN_ROLES else None
            trained.append(Trained(path, shape, mask, clip_group, muon=muon))
    if not trained:
        weights = {f"{term}_loss_weight": weight for term, weight in losses.items()}
        raise JobError(
            f"{spec.key('trainable_parameters_mask')} = "
            f"{list(spec.trainable_parameters_mask or [])} with {spec.key('objective')} = "
            f"{weights} leaves nothing to train: the indexer learns from its own loss alone, and "
            "the rest from the others; widen the mask or give a loss a weight"
        )
    return trained
