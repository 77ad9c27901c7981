"""The command that serves an export in each engine."""

import json
import shlex
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.files import ModelFiles
from speculator.drafters import family_of
from speculator.drafters.stored import Speculator
from speculator.export.source import GGUF_FILE

BASE_GGUF = "base.gguf"
# Of each format that is not named after its engine.
ENGINES_OF = {"fms": ["vllm"], "speculators": ["vllm"], "gguf": ["llama.cpp"], "mtp": ["vllm", "sglang"]}
PROGRAM = """
from transformers import AutoModelForCausalLM, AutoTokenizer
base, revision, draft = {base!r}, {revision!r}, {draft!r}
tokenizer = AutoTokenizer.from_pretrained(base, revision=revision)
model = AutoModelForCausalLM.from_pretrained(base, revision=revision)
assistant = AutoModelForCausalLM.from_pretrained(draft, dtype=model.dtype)
prompt = tokenizer("The sky is blue because", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, assistant_model=assistant, max_new_tokens=64)[0]))
"""


def serving_command(speculator: Speculator, format: str, path: Path | str, engine: str | None = None) -> str:
    """By default in the engines that the format is for."""
    if format == "arctic":
        return "ARCTIC_INFERENCE_ENABLED=1 " + _vllm(speculator, str(path), "arctic")
    commands: dict[str, Any] = {"vllm": _vllm, "sglang": _sglang, "llama.cpp": _llama_cpp, "transformers": _assistant}
    engines = [engine] if engine else ENGINES_OF.get(format, [format])
    return "\n# or\n".join(commands[name](speculator, str(path)) for name in engines)


def method_of(speculator: Speculator) -> str:
    """Its family, but that engines take DSpark for a method of its own."""
    return "dspark" if getattr(speculator.drafter.shape, "previous_token_rank", 0) else family_of(speculator.drafter)


def sglang_dtype(speculator: Speculator) -> str:
    """SGLang would run a float32 drafter in float16, beside a base model in bfloat16."""
    return "float16" if str(speculator.base_config.dtype).removeprefix("torch.") == "float16" else "bfloat16"


def _revision(speculator: Speculator) -> list[str]:
    return [f"--revision={speculator.base_revision}"] if speculator.base_revision else []


def _vllm(speculator: Speculator, path: str, method: str | None = None) -> str:
    method = method or method_of(speculator)
    if method == "mtp":  # whose export is the whole model
        model, options = [path], {"method": method}
    else:
        model = [speculator.base_model, *_revision(speculator)]
        options = {"method": {"mlp": "mlp_speculator", "llama": "draft_model"}.get(method, method), "model": path}
    options |= {"num_speculative_tokens": speculator.drafter.shape.depth}
    return shlex.join(["vllm", "serve", *model, "--speculative-config", json.dumps(options)])


def _sglang(speculator: Speculator, path: str) -> str:
    method, depth = method_of(speculator), speculator.drafter.shape.depth
    if method == "mtp":
        model, options = [f"--model-path={path}"], {"algorithm": "NEXTN"}
    else:
        model = [f"--model-path={speculator.base_model}", *_revision(speculator), f"--dtype={sglang_dtype(speculator)}"]
        options = {"algorithm": "STANDALONE" if method == "llama" else method.upper(), "draft-model-path": path}
    if method not in ("dflash", "dspark"):
        options |= {"num-steps": depth, "eagle-topk": "1"}
    options["num-draft-tokens"] = depth + 1  # SGLang counts the token that the draft starts from
    flags = [f"--speculative-{name}={value}" for name, value in options.items()]
    return shlex.join(["python", "-m", "sglang.launch_server", *model, *flags])


def _llama_cpp(speculator: Speculator, path: str) -> str:
    files, method = ModelFiles.named(speculator.base_name), method_of(speculator)
    is_local, lines = Path(files.repository).is_dir(), []
    if not files.gguf_file:
        base = ["--model", f"{path}/{BASE_GGUF}"]
        source = [speculator.base_model] if is_local else ["--remote", speculator.base_model]
        convert = shlex.join(["python", "convert_hf_to_gguf.py", *source, "--outfile", base[1]])
        lines.append(f"test -e {shlex.quote(base[1])} || {convert}  # llama.cpp's converter")
    elif is_local:
        base = ["--model", speculator.base_model]
    else:
        base = ["--hf-repo", files.repository, "--hf-file", files.gguf_file]
    kind = "simple" if method == "llama" else method
    draft = ["--model-draft", f"{path}/{GGUF_FILE}", "--spec-type", f"draft-{kind}"]
    counts = ["--spec-draft-n-max", str(speculator.drafter.shape.depth), "--spec-draft-p-min", "0", "--metrics"]
    return "\n".join([*lines, shlex.join(["llama-server", *base, *draft, *counts])])


def _assistant(speculator: Speculator, path: str) -> str:
    program = PROGRAM.format(base=speculator.base_model, revision=speculator.base_revision, draft=path)
    return f"python - <<'END'{program}END"
