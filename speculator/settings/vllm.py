"""The settings of `vllm`."""

from dataclasses import MISSING, dataclass

from fms_fsdp.options import option
from speculator.settings.train import TrainConfig


@dataclass(frozen=True, kw_only=True)
class VllmConfig(TrainConfig):
    """Print the `vllm serve` command that extracts the hidden states which `train` needs with the same flags."""

    hidden_states_path: str = option(
        MISSING, "A folder that the server and the trainer both see, such as /dev/shm/states.", section="vLLM"
    )
