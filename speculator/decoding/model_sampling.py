"""The sampling settings in force, beside those of the model's generation config, which engines apply by default."""

from typing import Any

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.pretrained import explaining
from fms_fsdp.folders import read_json
from speculator.decoding.decoder import Sampling
from speculator.settings.commands import DecodeSettings

FOLLOWED = "temperature", "top_p", "top_k"
# Each setting that changes the text, with the value at which it does nothing.
NEUTRAL = {
    **dict.fromkeys(["top_p", "typical_p", "repetition_penalty", "num_beams"], 1),
    **dict.fromkeys(["temperature", "top_k", "min_p", "presence_penalty", "frequency_penalty"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_new_tokens"], 0),
    **dict.fromkeys(["suppress_tokens", "bad_words_ids", "sequence_bias"]),
}
WHEN_SAMPLING = *FOLLOWED, "typical_p", "min_p", "epsilon_cutoff", "eta_cutoff"


def model_settings(model: str) -> dict[str, Any]:
    """Those of its generation config that have an effect."""
    with explaining(model):
        files = ModelFiles.named(model)
        found = ModelFiles.named(files.adapted_model() or model).find("generation_config.json")
    config = read_json(found) if found else {}
    if config.get("do_sample"):
        config = {"temperature": 1.0} | config
    names = [name for name in NEUTRAL if config.get("do_sample") is not False or name not in WHEN_SAMPLING]
    return {name: config[name] for name in names if config.get(name) not in (None, [], -1, NEUTRAL[name])}


def sampling_for(config: DecodeSettings, model: str) -> Sampling:
    own = model_settings(model) if config.generation_config else {}
    given = {name: value for name in FOLLOWED if (value := getattr(config, name)) is not None}
    followed = {name: own[name] for name in FOLLOWED if name in own} | given
    return Sampling(config.max_new_tokens, seed=config.seed, **followed)


def left_out(model: str, sampling: Sampling) -> dict[str, Any]:
    applied = {name: getattr(sampling, name) for name in FOLLOWED if sampling.temperature}
    return {name: value for name, value in model_settings(model).items() if applied.get(name) != value}


def left_out_sentence(settings: dict[str, Any]) -> str:
    listed = ", ".join(f"{name}={value}" for name, value in settings.items())
    cure = " --generation_config follows its temperature, top_p and top_k." if settings.keys() & FOLLOWED else ""
    return f"The model's generation config has {listed}, which an engine may apply and this left out.{cure}"
