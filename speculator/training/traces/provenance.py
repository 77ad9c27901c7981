"""States are known by all that computed them: the weights in their columns' names, and the rest in a provenance."""

from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.mesh import DTYPES
from speculator.settings.train import TrainConfig
from speculator.training.traces.runner import Runner


def provenance_of(base: BaseDescription, runner: Runner, in_8_bits: bool = False) -> str:
    dtype = next(name for name, dtype in DTYPES.items() if dtype == base.embedding.dtype)
    how = "int8" if in_8_bits else "exact" if runner.reads_locally else "server"
    return f"{base.config_fingerprint} {dtype} {how}"


def objection_to(provenance: str, base: BaseDescription, config: TrainConfig) -> str:
    """Why this run cannot replay such states, if it cannot. Shards of version 1 have no provenance."""
    model, dtype, how = provenance.split() or ("", "", "")
    if model not in ("", base.config_fingerprint):
        return "were computed under another config.json"
    if config.corpus_int8 is False and how in ("int8", ""):
        return "are not known to be exact, as --corpus_int8=false asks"
    if config.base_dtype and DTYPES.get(dtype) != DTYPES[config.base_dtype]:
        return f"are not known to have been computed in --base_dtype={config.base_dtype}"
    return ""
