"""The command that serves an export in each engine, as a shell takes it."""

import shlex
from dataclasses import replace
from pathlib import Path

from fms_fsdp.base.loading.files import ModelFiles
from speculator.drafters import family_of
from speculator.drafters.model_card import TEMPLATE_FILE, TUNED
from speculator.drafters.stored import Speculator
from speculator.engines import SERVERS
from speculator.engines.llama_cpp import LlamaCpp
from speculator.engines.served import Draft, Served
from speculator.export.source import GGUF_FILE

BASE_GGUF = "base.gguf"
# Of each format that is not named after its engine.
ENGINES_OF = {
    "fms": ["vllm"],
    "arctic": ["vllm"],
    "speculators": ["vllm"],
    "gguf": ["llama.cpp"],
    "mtp": ["vllm", "sglang"],
}
PROGRAM = """
from transformers import AutoModelForCausalLM, AutoTokenizer
base, revision, draft = {base!r}, {revision!r}, {draft!r}
tokenizer = AutoTokenizer.from_pretrained(base, revision=revision{trust})
model = AutoModelForCausalLM.from_pretrained(base, revision=revision{trust})
assistant = AutoModelForCausalLM.from_pretrained(draft, dtype=model.dtype)
prompt = tokenizer("The sky is blue because", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, assistant_model=assistant, max_new_tokens=64)[0]))
"""


def serving_command(speculator: Speculator, format: str, path: Path | str, engine: str | None = None) -> str:
    """By default in the engines that the format is for."""
    engines = [engine] if engine else ENGINES_OF.get(format, [format])
    return "\n# or\n".join(_command(speculator, format, str(path), name) for name in engines)


def tune_command(speculator: Speculator, format: str, path: Path | str, engine: str | None = None) -> str | None:
    """The line that measures it. None where `tune` cannot start the engine."""
    engine = engine or ENGINES_OF.get(format, ["vllm" if format == "transformers" else format])[0]
    trust = ["--trust_remote_code"] * speculator.trust_remote_code
    words = ["speculator", "tune", f"--engine={engine}", f"--speculator_path={path}", *trust]
    return shlex.join(words) if engine in SERVERS and format != "arctic" else None


def method_of(speculator: Speculator) -> str:
    """Its family, but that a DFlash with a Markov head is DSpark to an engine."""
    return "dspark" if getattr(speculator.drafter.shape, "previous_token_rank", 0) else family_of(speculator.drafter)


def served_by(speculator: Speculator, path: str) -> Served:
    """Its base model, with the chat format that the export in `path` was trained for."""
    return Served.named(
        speculator.base_name,
        speculator.tokenizer_path,
        template_file=f"{path}/{TEMPLATE_FILE}" if speculator.chat.get("chat_template") else None,
        template_kwargs=speculator.chat.get("chat_template_kwargs", {}),
        processor_kwargs=speculator.chat.get("mm_processor_kwargs", {}),
        trust_remote_code=speculator.trust_remote_code,
        config=speculator.base_config,
    )


def _command(speculator: Speculator, format: str, path: str, engine: str) -> str:
    if engine == "transformers":
        trust = ", trust_remote_code=True" * speculator.trust_remote_code
        program = PROGRAM.format(base=speculator.base_model, revision=speculator.base_revision, draft=path, trust=trust)
        return f"python - <<'END'{program}END"
    served, lines = served_by(speculator, path), []
    draft = Draft("arctic" if format == "arctic" else method_of(speculator), path, speculator.drafter.shape.depth)
    if (tuned := speculator.figures.get(TUNED)) and tuned["engine"] == engine:
        draft = replace(draft, **tuned["settings"])
    if engine == "llama.cpp":
        return _in_llama_cpp(speculator, served, replace(draft, path=f"{path}/{GGUF_FILE}"), path)
    if served.adapter and speculator.base_revision and draft.method != "mtp":  # engines take no adapter's revision
        lines.append(_download(speculator.base_model, speculator.base_revision, f"{path}/adapter"))
        served = replace(served, adapter=replace(served.adapter, path=f"{path}/adapter"))
    return "\n".join([*lines, shlex.join(SERVERS[engine].usual().command(served, draft))])


def _in_llama_cpp(speculator: Speculator, served: Served, draft: Draft, path: str) -> str:
    files, engine, lines = ModelFiles.named(speculator.base_name), LlamaCpp.usual(), []
    if not files.gguf_file:
        model = f"{path}/{BASE_GGUF}"
        steps = " && ".join(_conversion(served, speculator.base_revision, path))
        lines.append(f"test -e {shlex.quote(model)} || {{ {steps}; }}  # llama.cpp's converter")
    elif files.revision:
        model = f"{path}/base/{files.gguf_file}"
        lines.append(_download(files.repository, files.revision, f"{path}/base", files.gguf_file))
    else:
        model = speculator.base_model
        if not Path(files.repository).is_dir():
            engine = LlamaCpp((*engine.words, "--hf-repo", files.repository, "--hf-file", files.gguf_file))
    return "\n".join([*lines, shlex.join(engine.command(replace(served, model=model), draft))])


def _conversion(served: Served, adapter_revision: str | None, path: str) -> list[str]:
    """The steps that write the base model as GGUF, with any adapter merged in."""
    steps = []

    def fetched(name: str, revision: str | None, folder: str) -> str:
        if Path(name).is_absolute():
            return name
        steps.append(_download(name, revision, f"{path}/{folder}"))
        return f"{path}/{folder}"

    base, merged = fetched(served.model, served.revision, "base"), f"{path}/{BASE_GGUF}"
    if not served.adapter:
        return [*steps, shlex.join(["python", "convert_hf_to_gguf.py", base, "--outfile", merged])]
    adapter = fetched(served.adapter.path, adapter_revision, "adapter")
    plain, lora = f"{path}/unadapted.gguf", f"{path}/adapter.gguf"
    return [
        *steps,
        shlex.join(["python", "convert_hf_to_gguf.py", base, "--outfile", plain]),
        shlex.join(["python", "convert_lora_to_gguf.py", adapter, "--base", base, "--outfile", lora]),
        shlex.join(["llama-export-lora", "--model", plain, "--lora", lora, "--output", merged]),
    ]


def _download(name: str, revision: str | None, folder: str, *files: str) -> str:
    pinned = [f"--revision={revision}"] if revision else []
    return shlex.join(["hf", "download", name, *files, *pinned, "--local-dir", folder])
