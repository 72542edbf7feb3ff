"""The trainer's schema: the job's `model` block, and one stage's `objective`."""

from typing import Any, Self

from pydantic import BaseModel, SerializeAsAny, field_validator, model_validator

from shoal.job.section import problem
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf.config import parse_model
from shoal_trainers.lm.limits import MAX_STACKS
from shoal_trainers.lm.objective import Objective

_DEEPSEEK_MTP_WEIGHT = 0.3


class LmConfig(BaseModel):
    model: SerializeAsAny[ModelConfig]
    objective: Objective

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model(cls, given: Any) -> Any:
        return parse_model(given) if type(given) is dict else given

    @model_validator(mode="after")
    def _check_stacks(self) -> Self:
        if (stacks := len(self.model.stacks)) > MAX_STACKS:
            remedy = (
                f"the layers form {stacks:,} runs of one kind, and a model has at most "
                f"{MAX_STACKS}; use fewer layers, or let their kinds alternate less often"
            )
            raise problem("model.num_hidden_layers", self.model.num_hidden_layers, remedy)
        return self

    @model_validator(mode="after")
    def _fit_objective_to_model(self) -> Self:
        model, given = self.model, self.objective.model_dump(exclude_unset=True)
        for key, (is_possible, remedy) in _requirements(model).items():
            if given.get(key) and not is_possible:
                raise problem(f"objective.{key}", given[key], remedy)
        self.objective = Objective(**_defaults(model, self.objective.lm_loss_weight) | given)
        return self


def _requirements(model: ModelConfig) -> dict[str, tuple[bool, str]]:
    indexer = bool(model.indexer), "needs model.use_indexer: true"
    mtp = model.num_nextn_predict_layers > 0, "needs model.num_nextn_predict_layers: 1, or more"
    return {
        "indexer_loss_weight": indexer,
        "indexer_sparse_training": indexer,
        "balance_loss_weight": (any(model.routed_layers), "the model has no layer with experts"),
        "mtp_loss_weight": mtp,
    }


def _defaults(model: ModelConfig, lm_loss_weight: float) -> dict[str, Any]:
    """Returns the keys of `Objective` whose defaults depend on the model."""
    defaults: dict[str, Any] = {}
    if not model.indexer:
        defaults |= {"indexer_loss_weight": 0.0, "indexer_sparse_training": False}
    if not lm_loss_weight:  # a further loss would unfreeze the main model
        return defaults
    if model.lora:  # only the adapters train, unless the job asks for more
        return defaults | {"indexer_loss_weight": 0.0}
    if any(model.routed_layers) and model.moe.top_k < model.moe.num_experts:
        defaults["balance_loss_weight"] = model.moe.balance_loss_weight
    if model.num_nextn_predict_layers and model.is_set_by_job("num_nextn_predict_layers"):
        defaults["mtp_loss_weight"] = _DEEPSEEK_MTP_WEIGHT
    return defaults
