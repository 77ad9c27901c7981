"""Finding a model by name or folder, with the ways that can fail put in the user's terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, LlamaTokenizer

from fms_fsdp.errors import UserError

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
CURES = {
    GatedRepoError: "It is gated: accept its licence on huggingface.co, then run `hf auth login`.",
    RepositoryNotFoundError: "No such folder or hub model: check the spelling, or run `hf auth login` if it is private.",
    HFValidationError: "There is no such folder, and it is not a hub name such as owner/model.",
    LocalEntryNotFoundError: "The hub did not give it, and it is not cached: check the name and the network, or give "
    "a folder.",
}


def canonical_name(model_path: str) -> str:
    """A name that finds the model again from any working directory."""
    path = Path(model_path).expanduser()
    return str(path.resolve()) if path.exists() else model_path


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn a failure to load `name` into a message with its cure."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause: BaseException | None = error
        while cause is not None:
            for kind, cure in CURES.items():
                if isinstance(cause, kind):
                    raise UserError(f"Cannot load {name}. {cure}") from None
            cause = cause.__cause__ or cause.__context__
        cure = " Add --trust_remote_code if you trust its code." if "trust_remote_code" in str(error) else ""
        raise UserError(f"Cannot load {name}: {str(error).strip().splitlines()[0]}{cure}") from None


def load_config(name: str, trust_remote_code: bool = False) -> Any:
    """The config of the text model, if it is one that trees of drafts can be verified on."""
    with explaining(name):
        whole = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if whole.is_encoder_decoder:
        raise UserError(f"{name} is an encoder-decoder model. Speculators need a decoder-only causal model.")
    config = whole.get_text_config(decoder=True)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole), None)
    if model_class is None and not trust_remote_code:
        raise UserError(f"{name} is a {whole.model_type} model. Speculators need a decoder-only causal model.")
    other_layers = set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS
    if other_layers or getattr(model_class, "_is_stateful", False):
        raise UserError(
            f"{name} has recurrent layers or other layers that are not plain attention, so a tree of drafts cannot be "
            "verified on it in one pass. Use a model whose layers are all attention."
        )
    return config


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """A tokenizer from a hub name, a folder, or a SentencePiece file."""
    path = Path(name)
    with explaining(f"the tokenizer of {name}"):
        if path.is_file():
            return LlamaTokenizer.from_pretrained(path.parent, vocab_file=str(path), add_bos_token=True)
        if (path / "tokenizer.model").exists() and not (path / "tokenizer_config.json").exists():
            return load_tokenizer(str(path / "tokenizer.model"))
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def find_end_tokens(generation_config: Any, tokenizer: Any) -> frozenset[int]:
    """Every token that ends an answer. Chat models often list theirs in the generation config alone."""
    listed = generation_config.eos_token_id
    tokens = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)
