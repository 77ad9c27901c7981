"""Finding a model by name or folder, with the ways that can fail put in the user's terms."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from sentencepiece import SentencePieceProcessor
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GgufConfig
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from fms_fsdp.base.loading.adapters import adapter_weights, apply_adapter, is_for_wrapper
from fms_fsdp.base.loading.files import ADAPTER_CONFIG, ModelFiles
from fms_fsdp.base.loading.quantized import (
    BLOCKS_ONLY,
    explaining_format,
    method_of,
    prepare_quantized,
    quantization_of,
    require_packages,
    stays_packed,
)
from fms_fsdp.base.models.parts import decoder_of, outside_description, towers_of
from fms_fsdp.errors import UserError

log = logging.getLogger(__name__)
AUTO_CLASSES = [AutoModelForCausalLM, AutoModelForImageTextToText]
CURES = {
    GatedRepoError: "It is gated: accept its licence on huggingface.co, then run `hf auth login`.",
    RepositoryNotFoundError: "No such folder or hub model: check the name, or run `hf auth login` if it is private.",
    RevisionNotFoundError: "It has no such branch, tag or commit: check --revision.",
    HFValidationError: "There is no such folder, and it is not a hub name such as owner/model.",
    LocalEntryNotFoundError: "The hub did not give it, and it is not cached: check the name and the network, or give "
    "a folder.",
}


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn a failure to load `name` into a message with its cure."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause: BaseException | None = error
        while cause is not None:
            for kind, cure in CURES.items():
                if isinstance(cause, kind):
                    raise UserError(f"Cannot load {name}. {cure}") from None
            cause = cause.__cause__ or cause.__context__
        cure = " Add --trust_remote_code if you trust its code." if "trust_remote_code" in str(error) else ""
        if "tiktoken" in str(error):  # transformers' last resort, after it failed to convert a SentencePiece file
            cure = " If it is a SentencePiece tokenizer, run `pip install protobuf` instead."
        raise UserError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}{cure}") from None


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config of the text model, if it is a causal one that can load here."""
    with explaining(name):
        whole = whole_config(name, trust_remote_code)
    if whole.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model. Speculators need a decoder-only causal model.")
    if not trust_remote_code and not any(type(whole) in auto._model_mapping for auto in AUTO_CLASSES):
        raise UserError(f"{name} is a {whole.model_type} model. Speculators need a decoder-only causal model.")
    config = whole.get_text_config(decoder=True)
    if getattr(config, "word_embed_proj_dim", None) not in (None, getattr(config, "hidden_size", None)):
        raise UserError(f"{name}'s embeddings are narrower than its hidden states. Use a model where they are as wide.")
    # Engines know a wrapper by its own class.
    config.architectures = whole.architectures
    if quantization := quantization_of(whole):
        config.quantization_config = quantization
    return config


def _checkpoint(name: str) -> tuple[ModelFiles, ModelFiles | None]:
    """The files of the whole model, and those of the adapter on it."""
    files = ModelFiles.named(name)
    adapted = files.adapted_model()
    return (ModelFiles.named(adapted), files) if adapted else (files, None)


def whole_config(name: str, trust_remote_code: bool) -> Any:
    files, adapter = _checkpoint(name)
    if files.gguf_file:
        require_packages(name, "gguf")
    if adapter:
        adapter_weights(adapter)
    with explaining(f"{files.repository}, the model that the adapter {name} names" if adapter else name):
        config = AutoConfig.from_pretrained(files.repository, **files.arguments, trust_remote_code=trust_remote_code)
    prepare_quantized(name, config)
    return config


def _whole_model(name: str, dtype: torch.dtype, trust_remote_code: bool, wrapper: bool = False) -> Any:
    """On the meta device. Unless the `wrapper` is asked for, a language model alone if transformers has its class."""
    config, adapter = whole_config(name, trust_remote_code), _checkpoint(name)[1]
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    able = [auto for auto in AUTO_CLASSES if type(config) in auto._model_mapping or auto.__name__ in remote]
    auto = (able or AUTO_CLASSES)[-1 if wrapper or (able and adapter and is_for_wrapper(adapter)) else 0]
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    if quantization := quantization_of(config):
        model.config.quantization_config = quantization
    return model


def _unneeded(model: Any, blocks: bool) -> list[str]:
    return towers_of(model) if blocks else outside_description(model)


def _swap(model: Any, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Gives those that were there."""
    earlier = {name: model.get_submodule(name) for name in modules}
    for name, module in modules.items():
        model.set_submodule(name, module)
    return earlier


def empty_model(name: str, dtype: torch.dtype, trust_remote_code: bool = False, blocks: bool = True) -> Any:
    """The model that `load_model` gives, on the meta device: its shapes, and no weights."""
    with explaining(name):
        model = _whole_model(name, dtype, trust_remote_code)
    _swap(model, {part: nn.Identity() for part in _unneeded(model, blocks)})
    return model


def load_model(
    name: str, dtype: torch.dtype, trust_remote_code: bool = False, blocks: bool = True, device: Any = None
) -> Any:
    """The model with every weight from its checkpoint, but for a wrapper's towers. Without `blocks`, only the
    embedding, the final norm and the head are read. It is on the host, or if its weights stay packed, on `device`."""
    with explaining(name):
        empty = _whole_model(name, dtype, trust_remote_code)
    return _loaded(name, empty, _unneeded(empty, blocks), _checkpoint(name)[1], trust_remote_code, blocks, device)


def load_towers(name: str, dtype: torch.dtype, trust_remote_code: bool, decoder: Any, device: torch.device) -> Any:
    """A multimodal wrapper on the device, with no head, around a decoder that is there already."""
    with explaining(name):
        empty, adapter = _whole_model(name, dtype, trust_remote_code, wrapper=True), _checkpoint(name)[1]
    names = {module: own for own, module in empty.named_modules()}
    unneeded = [names[decoder_of(empty)], names[empty.get_output_embeddings()]]
    adapter = adapter if adapter and is_for_wrapper(adapter) else None
    model = _loaded(name, empty, unneeded, adapter, trust_remote_code, True, device).to(device)
    _swap(model.eval().requires_grad_(False), {unneeded[0]: decoder})
    model.config.text_config = decoder.config
    return model


def _loaded(
    name: str,
    empty: Any,
    unneeded: list[str],
    adapter: ModelFiles | None,
    trust_remote_code: bool,
    blocks: bool,
    device: Any,
) -> Any:
    with explaining(name):
        files, dtype = _checkpoint(name)[0], empty.get_input_embeddings().weight.dtype
        arguments = files.arguments | {"config": empty.config, "dtype": dtype, "trust_remote_code": trust_remote_code}
        if files.gguf_file:
            arguments["quantization_config"] = GgufConfig(dequantize=True)
        elif files.find(ADAPTER_CONFIG):
            log.warning("%s has whole weights, so its adapter is left out, as engines do.", files.repository)
            arguments["adapter_kwargs"] = {"subfolder": "no adapter"}  # transformers has no switch for this
        if not blocks and method_of(empty.config) in BLOCKS_ONLY:  # its quantizer would look for blocks
            del empty.config.quantization_config
        if stays_packed(empty.config):
            arguments["device_map"] = device
        with explaining_format(name, empty.config):
            model, report = _without(type(empty), unneeded, blocks).from_pretrained(
                files.repository,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **arguments,
            )
    model.__class__ = type(empty)
    if random := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(
            f"The checkpoint of {name} lacks {len(random)} of the weights that its config.json describes, or has them "
            f"in another shape: {', '.join(random[:3])}. Download it again, or give the complete causal model."
        )
    if adapter:  # it must find every module that it has weights for
        stand_ins = _swap(model, {part: empty.get_submodule(part) for part in unneeded})
        with explaining(name):
            model = apply_adapter(model, adapter)
        _swap(model, stand_ins)
    return model


def _without(model_class: Any, parts: list[str], runs: bool) -> Any:
    """The class with these modules left out, so that loading neither reads their weights nor reports them."""

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(model, *args, **kwargs)
        _swap(model, {part: nn.Identity() for part in parts})
        present = model.state_dict()
        model.all_tied_weights_keys = {k: tied for k, tied in model.all_tied_weights_keys.items() if k in present}
        model._keys_to_ignore_on_load_unexpected = {".*"}

    members = {"__init__": build, "__module__": model_class.__module__}
    if not runs:  # initialising may look for the missing modules, and only fills the buffers that a pass needs
        members["initialize_weights"] = lambda _: None
    # transformers looks up conversions and abilities by a class's name and module.
    return type(model_class.__name__, (model_class,), members)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """A tokenizer from a hub name, a folder, or a SentencePiece file."""
    path = Path(name)
    if path.is_file() and path.suffix != ".gguf":
        return load_tokenizer(str(path.parent), trust_remote_code) if path.suffix == ".json" else SentencePiece(path)
    if (path / "tokenizer.model").exists() and not any(path.glob("tokenizer*.json")):
        return SentencePiece(path / "tokenizer.model")
    with explaining(f"the tokenizer of {name}"):
        files, adapter = _checkpoint(name)
        if adapter and adapter.find("tokenizer_config.json"):  # fine-tuning often changes the chat template
            files = adapter
        return AutoTokenizer.from_pretrained(files.repository, **files.arguments, trust_remote_code=trust_remote_code)


class SentencePiece(SentencePieceBackend):
    """A bare tokenizer.model, run by SentencePiece itself: a conversion would assume Llama's settings."""

    def __init__(self, path: Path) -> None:
        try:
            model = SentencePieceProcessor(str(path))
        except (OSError, RuntimeError):
            raise UserError(f"{path} is not a SentencePiece model. Give the folder of the tokenizer instead.") from None
        ids = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        special = {role: model.id_to_piece(token) for role, token in ids.items() if token >= 0}
        pattern = "bos" if "bos_token" in special else "none"
        super().__init__(vocab_file=str(path), special_tokens_pattern=pattern, **special)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.sp_model.decode_pieces([token for token in tokens if token])

    def _convert_id_to_token(self, index: int) -> str:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return self.sp_model.id_to_piece(index) if index < self.vocab_size else ""


def find_end_tokens(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    """Every token that ends an answer. Chat models often list theirs in the generation config alone."""
    listed = generation_config.eos_token_id
    tokens = [*(listed if isinstance(listed, list) else [listed]), tokenizer and tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)
