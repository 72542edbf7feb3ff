"""Tells FP8 checkpoints, which are dequantized, from those that have to be refused."""

from collections.abc import Mapping
from typing import Any

from shoal.checkpoint.safetensors import Tensor
from shoal.errors import JobError
from shoal.pretrained.repository import Repository
from shoal.storage.text_io import read_json

_MODELOPT = "hf_quant_config.json"  # where NVIDIA's exports keep their scheme
# The last part of a tensor's name in GPTQ, AWQ, MLX, bitsandbytes and compressed-tensors.
_PACKED = {"qweight", "scales", "absmax", "SCB", "weight_packed", "weight_scale"}
REMEDY = (
    "only quant_method fp8, as in DeepSeek's releases, can be dequantized; "
    "name the model's bfloat16 or FP8 release instead"
)


def fp8_block_size(repository: Repository) -> tuple[int, int] | None:
    """Returns the shape of the blocks that share a scale. None means per-tensor, or no FP8.

    Raises for any other scheme that the checkpoint declares.
    """
    config = repository.config()
    scheme = config.get("quantization_config")
    if isinstance(scheme, dict) and scheme.get("quant_method") == "fp8":
        match scheme.get("weight_block_size"):
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
            case other:
                raise JobError(
                    f"{repository.about}: quantization_config.weight_block_size = {other} "
                    "should be two positive numbers; correct its config.json"
                )
    declared = {key: config.get(key) for key in ("quantization_config", "quantization")}
    if (file := repository.fetch([_MODELOPT]) / _MODELOPT).is_file():
        modelopt = read_json(file).get("quantization")
        declared[_MODELOPT] = modelopt.get("quant_algo") if isinstance(modelopt, dict) else modelopt
    for where, scheme in declared.items():
        if scheme:
            raise JobError(f"{repository.about}: its {where} names {_name_of(scheme)}; {REMEDY}")
    return None


def refuse_packed(about: str, tensors: Mapping[str, Tensor]) -> None:
    """Raises for tensors of a scheme that the checkpoint does not declare."""
    for name in tensors:
        if name.rpartition(".")[2] in _PACKED:
            raise JobError(f"{about}: the tensor {name} shows that it is quantized; {REMEDY}")


def _name_of(scheme: Any) -> str:
    if isinstance(scheme, dict):
        known = (scheme.get(key) for key in ("quant_algo", "quant_method"))
        return str(next(filter(None, known), scheme))
    return str(scheme)
