"""The base model: where it runs, how it renders chats, and a server that takes its place."""

import ast
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from fms_fsdp.base.loading.names import canonical_name
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.errors import UserError
from fms_fsdp.options import changeable, per_launch

LARGEST_TEMPLATE = 1 << 20
SECRET = re.compile(r"--(admin.)?api.key\b(?!.file)|--hf.token|-hft\b|\b\w*(API_KEY|_TOKEN|SECRET|PASSWORD)=")


@dataclass(frozen=True, kw_only=True)
class ChatSettings:
    chat_template: str | None = changeable(
        None,
        "The Jinja file that the server was started with, or the name of one of the tokenizer's templates. Unset: the "
        "speculator's if it was trained with one, or else the model's own.",
    )
    chat_template_kwargs: str | None = changeable(
        None, "Variables for the chat template as JSON, such as '{\"enable_thinking\": false}'. A row's own come first."
    )
    mm_processor_kwargs: str | None = changeable(
        None, "Settings of the image processor as JSON, as vLLM takes them, such as '{\"max_pixels\": 1003520}'."
    )

    def template_text(self, named: Any) -> str | None:
        """`named` is the tokenizer's template, or its templates by name."""
        given = self.chat_template
        if not given or "{{" in given or "{%" in given:  # vLLM takes the text in place of a file, too
            return given
        path, names = os.path.expanduser(given), named if isinstance(named, dict) else {}
        if given in names and not os.path.isfile(path):
            return names[given]
        try:
            with open(path, encoding="utf-8-sig") as file:
                text = file.read(LARGEST_TEMPLATE + 1)
            if len(text) > LARGEST_TEMPLATE:
                raise UserError(f"--chat_template={given} is over 1 MiB. Name the Jinja file that the server reads.")
            # chat_template.json and tokenizer_config.json
            text = json.loads(text)["chat_template"] if path.lower().endswith(".json") else text
        except OSError as error:
            others = f", or one of the tokenizer's templates: {', '.join(names)}" if names else ""
            raise UserError(f"Cannot read --chat_template={given}: {error.strerror}. Name a file{others}.") from None
        except UnicodeError:
            raise UserError(f"--chat_template={given} is not UTF-8 text. Save it as UTF-8.") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            text = None
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"--chat_template={given} does not hold one template. Name a file with its Jinja text.")
        return text

    def template_kwargs(self) -> dict[str, Any] | None:
        return _object("chat_template_kwargs", self.chat_template_kwargs, '{"enable_thinking": false}')

    def processor_kwargs(self) -> dict[str, Any] | None:
        return _object("mm_processor_kwargs", self.mm_processor_kwargs, '{"max_pixels": 1003520}')


def _object(flag: str, text: str | None, example: str) -> dict[str, Any] | None:
    if text is None:
        return None
    for parse in json.loads, ast.literal_eval:  # a dict from the Python API arrives as its text
        try:
            kwargs = json.loads(json.dumps(parse(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(kwargs, dict):
            return kwargs
    raise UserError(
        f"--{flag} must be a JSON object, not {text[:200]!r}. Quote it for the shell: --{flag}='{example}'."
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ChatSettings, BaseOptions):
    device: str = per_launch("auto", "Where to run; auto takes CUDA if there is one.", choices=("auto", "cpu", "cuda"))
    nproc: int = per_launch(1, "Start this many ranks on this machine.", low=1, high=1024)

    def base_name(self) -> str:
        """The name that loads the model at its revision, from any working directory."""
        if not self.model_path:
            raise UserError(
                "--model_path is needed: a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder."
            )
        return canonical_name(self.model_path, self.revision)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    engine_command: str | None = per_launch(
        None,
        "The engine's program with your own flags, such as 'vllm serve --tensor-parallel-size 2'. Unset: from PATH.",
        section="In the engine",
    )
    served_model: str | None = per_launch(
        None, "What the engine loads, such as a Q4 GGUF file of the model. Unset: the base model."
    )
    candidates: tuple[str, ...] = per_launch(
        (), "Other drafters and small models to try: hub names, folders or GGUF files, separated by commas."
    )

    def __post_init__(self) -> None:
        if secret := SECRET.search(self.engine_command or ""):
            raise UserError(
                f"--engine_command has {secret[0].rstrip('=')}, and the command is stored with the results. Leave "
                "that out, and set it in the environment."
            )


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    server: str | None = per_launch(
        None,
        "The URL of an OpenAI-compatible server of the base model, which then generates all text. Its API key, if it "
        "has one, is read from SPECULATOR_API_KEY.",
        section="Server",
    )
    server_model: str | None = per_launch(None, "The model's name on a server that has several.")
    server_concurrency: int | None = per_launch(
        None,
        "Most requests that each rank has in flight; fewer while the server is busy. Unset: 256, or 32 in all if the "
        "server has a drafter.",
        low=1,
        high=4096,
    )
    server_timeout: float | None = per_launch(
        None, "Seconds that the server may go without answering any request. Unset: 600, or 30 if it is down.", above=0
    )
    server_layers: tuple[int, ...] = per_launch(
        (), "The layers that a vLLM extracts, if `speculator vllm` did not write its command.", low=0
    )
