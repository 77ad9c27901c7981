"""What could draft for a model, in the form that the engine loads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gguf import GGUFReader

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.names import canonical_name, split_revision
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.errors import UserError
from speculator.drafters import BLOCK_DRAFTERS, family_of
from speculator.drafters.mtp.checkpoint import find_head
from speculator.drafters.stored import Speculator, tensor_files
from speculator.engines.interface import Engine, Knobs
from speculator.engines.served import NGRAM, Draft
from speculator.engines.support import ENGINES
from speculator.export import method_and_format
from speculator.export.formats import mtp
from speculator.export.formats.dflash import USUAL_BLOCK
from speculator.export.gguf.file import bits_per_weight
from speculator.export.gguf.writing import PRECISION
from speculator.export.serving import method_of
from speculator.export.source import GGUF_FILE, read_config
from speculator.storage.locate import find_ours, find_speculator
from speculator.tuning.work_folder import WorkFolder, downloaded

FIRST_TOKENS, FIRST_MATCH = 3, 3
BITS = {"Q8_0": 8.5, "Q4_0": 4.5}


@dataclass(frozen=True)
class Candidate:
    name: str  # with no path, since a model card shows it
    first: Draft
    most_tokens: int | None = None  # of a drafter that has weights for each, or a block
    needless: list[str] = field(default_factory=list)  # precisions that are no smaller than its own

    def knobs(self, engine: Engine, has_gpu: bool, samples: bool) -> Knobs:
        knobs = engine.knobs(self.first, has_gpu)
        counts = [count for count in knobs["tokens"] if count < (self.most_tokens or count + 1)]
        knobs["tokens"] = sorted({*counts, self.first.tokens, self.most_tokens or self.first.tokens})
        knobs["precision"] = [value for value in knobs.get("precision", ()) if value not in self.needless]
        return {name: values for name, values in knobs.items() if len(values) > 1 and (samples or name != "sampled")}


LOOKUP = Candidate("n-gram lookup", Draft(NGRAM, tokens=FIRST_TOKENS, ngram=FIRST_MATCH))
OWN_HEAD = Candidate("its own MTP head", Draft("mtp", tokens=FIRST_TOKENS))


def lookup(engine: Engine) -> Candidate:
    """With a length of match only where the engine takes one."""
    takes_match = "ngram" in engine.knobs(LOOKUP.first, False)
    return LOOKUP if takes_match else replace(LOOKUP, first=replace(LOOKUP.first, ngram=None))


def has_head(name: str) -> bool:
    if ModelFiles.named(name).gguf_file:
        return any(key.endswith(".nextn_predict_layers") and x.contents() for key, x in _read(name).fields.items())
    try:
        return find_head(name) is not None
    except UserError:  # one that we cannot train, which the engine may still serve
        return True


def candidate_named(name: str, engine: Engine, work: WorkFolder, base: Callable[[], BaseDescription]) -> Candidate:
    """A run, an export, a published drafter, a small model or a GGUF file of one. Converting may need the `base`."""
    name = canonical_name(name)
    title, path = Path(split_revision(name)[0]).name, downloaded(name)
    if path.is_file():
        if engine.name != "llama.cpp":
            raise UserError(f"{name} is a GGUF file, which drafts only in llama.cpp. Give the model's folder.")
        return _in_gguf(title, str(path))
    if ours := find_ours(str(path)):
        return candidate_of(ours, title, engine, work)
    if mtp.is_export(path):
        method, format = "mtp", "mtp"
    else:
        method, format = method_and_format(path)
    if format == "gguf" == _format(engine, method, name):
        return _in_gguf(title, str(path / GGUF_FILE))
    if format != "gguf" and not tensor_files(ModelFiles(str(path))):
        raise UserError(f"{name} has no safetensors weights, and pickled ones can run code. Convert them.")
    if format == _format(engine, method, name) or (format, engine.name) == ("arctic", "vllm"):
        # An engine finds a hub model in the cache by its name, which also works on another machine.
        draft = Draft("arctic" if format == "arctic" else method, str(path) if split_revision(name)[1] else name)
        return _limited(Candidate(title, draft), _most_tokens(path, method))
    if format == "transformers":
        return _in_gguf(title, work.converted(name, PRECISION))
    return candidate_of(find_speculator(str(path), base()), title, engine, work)


def candidate_of(speculator: Speculator, title: str, engine: Engine, work: WorkFolder) -> Candidate:
    method, depth = method_of(speculator), speculator.drafter.shape.depth
    path = work.exported(speculator, _format(engine, method, f"The {family_of(speculator.drafter)} drafter"))
    if engine.name == "llama.cpp":
        return _in_gguf(title, path)
    return _limited(Candidate(title, Draft(method, path)), depth if method in ("mlp", *BLOCK_DRAFTERS) else None)


def _format(engine: Engine, method: str, name: str) -> str:
    formats = ENGINES[engine.name]
    if method not in formats:
        raise UserError(f"{name} cannot draft in {engine.title}, which serves {', '.join(formats)} and no {method}.")
    return formats[method]


def _limited(candidate: Candidate, most: int | None) -> Candidate:
    """It starts from the count that it was trained for."""
    return replace(candidate, first=replace(candidate.first, tokens=most or FIRST_TOKENS), most_tokens=most)


def _most_tokens(folder: Path, method: str) -> int | None:
    config = read_config(folder)
    config |= config.section("dflash_config").values
    if method == "mlp":
        return config.read("n_predict", int)
    if method in BLOCK_DRAFTERS:
        return config.read("block_size", int, USUAL_BLOCK) - (not config.get("sample_from_anchor", method == "dspark"))
    return None


def _in_gguf(title: str, file: str) -> Candidate:
    reader = _read(file)
    values = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("tokenizer.")}
    kind = values["general.architecture"]
    method = "dspark" if any("markov" in tensor.name for tensor in reader.tensors) else kind
    method = "dflash2" if values.get("dflash.selector_rank") else method
    draft = Draft(method if kind in ("eagle3", "dflash") else "llama", file)
    needless = [precision for precision, bits in BITS.items() if bits > 0.8 * bits_per_weight(reader)]
    block = values.get("dflash.block_size")
    most = block and block - (not values.get("dflash.sample_from_anchor", method == "dspark"))
    return _limited(Candidate(title, draft, needless=needless), most)


def _read(name: str) -> GGUFReader:
    try:
        reader = GGUFReader(downloaded(name))
        reader.fields["general.architecture"].contents()
    except (ValueError, LookupError) as error:
        raise UserError(f"{name} is damaged, or no GGUF file ({error}). Download or convert it again.") from None
    return reader
