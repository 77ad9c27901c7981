"""Arctic Inference's layout of the MLP speculator: IBM's, under another name and bound to a base architecture."""

from speculator.drafters.stored import Speculator
from speculator.export.converter import Contents, Converter
from speculator.export.formats import fms
from speculator.export.formats.vllm_options import base_architectures, vllm_command
from speculator.export.source import Fields

ARCHITECTURE = "ArcticMLPSpeculatorPreTrainedModel"


def contents(speculator: Speculator) -> Contents:
    config, tensors = fms.contents(speculator)
    return {**config, "architectures": [ARCHITECTURE], "base_model_archs": base_architectures(speculator)}, tensors


def command(speculator: Speculator, path: str) -> str:
    return "ARCTIC_INFERENCE_ENABLED=1 " + vllm_command(speculator, "arctic", path)


def recognises(config: Fields) -> bool:
    return ARCHITECTURE in config.items("architectures", str)


CONVERTERS = {"mlp": Converter(contents, command, recognises, fms.load)}
