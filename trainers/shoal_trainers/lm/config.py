"""The trainer's schema: the job's `model` block, and one stage's `objective`."""

from typing import Any, Self

from pydantic import BaseModel, SerializeAsAny, field_validator, model_validator

from shoal.job.section import problem
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf.config import parse_model
from shoal_trainers.lm.limits import MAX_STACKS
from shoal_trainers.lm.objective import Objective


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
        objective = self.objective
        if not self.model.indexer:
            off = {"indexer_loss_weight": 0.0, "indexer_sparse_training": False}
            for key in sorted(objective.model_fields_set & off.keys()):
                if value := getattr(objective, key):
                    raise problem(f"objective.{key}", value, "needs model.use_indexer: true")
            self.objective = objective.model_copy(update=off)
        elif self.model.lora and objective.lm_loss_weight:
            # Only the adapters train, unless the job asks for the indexer's loss too.
            given = objective.model_dump(exclude_unset=True)
            self.objective = Objective(**{"indexer_loss_weight": 0.0} | given)
        if objective.balance_loss_weight and not any(self.model.routed_layers):
            raise problem(
                "objective.balance_loss_weight",
                objective.balance_loss_weight,
                "the model has no layer with experts",
            )
        return self
