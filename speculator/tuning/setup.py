"""From the flags of `tune` to an engine with its model, and the candidates. Every refusal comes before any timing."""

import shutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fms_fsdp.base.loading.files import ModelFiles
from fms_fsdp.base.loading.load import load_description
from fms_fsdp.base.loading.names import canonical_name, split_revision
from fms_fsdp.base.loading.options import BaseOptions
from fms_fsdp.base.loading.pretrained import load_config, load_tokenizer
from fms_fsdp.base.models.description import BaseDescription
from fms_fsdp.errors import UserError
from fms_fsdp.mesh import World
from speculator.drafters.model_card import trained_chat
from speculator.engines import SERVERS
from speculator.engines.interface import Engine
from speculator.engines.llama_cpp import LlamaCpp
from speculator.engines.served import Served
from speculator.export.serving import BASE_GGUF
from speculator.settings.commands import TuneConfig
from speculator.storage.locate import base_name_of, find_ours, for_model, local_folder
from speculator.storage.run_folder import RunFolder
from speculator.tuning.candidates import OWN_HEAD, Candidate, candidate_named, candidate_of, has_head, lookup
from speculator.tuning.deployment import Deployment
from speculator.tuning.work_folder import WorkFolder, convertible_tokenizer, downloaded

OURS = "this speculator"


def find_engine(name: str, command: str | None) -> Engine:
    kind = SERVERS[name]
    if not (command or shutil.which(kind.program)):
        raise UserError(f"{kind.program} is not on PATH. Install {kind.title}, or give it as --engine_command.")
    return kind.typed(command) if command else kind.usual()


class Setup:
    """Making one checks the flags, and downloads and converts no weights but a speculator's."""

    def __init__(self, config: TuneConfig, tokenizer_path: str | None = None) -> None:
        self.config, path = config, config.speculator_path
        self.engine, pasted = find_engine(config.engine, config.engine_command).taking_model()
        self.engine_downloads = isinstance(self.engine, LlamaCpp) and self.engine.downloads_model
        if config.served_model and (pasted or self.engine_downloads):
            raise UserError("--engine_command names a model, and so does --served_model. Leave one out.")
        served = config.served_model or pasted
        self.ours = find_ours(path) if path else None
        if config.model_path:
            self.name = canonical_name(config.model_path, config.revision)
        elif path or served:
            self.name = (
                self.ours.base_name if self.ours else base_name_of(path) if path else canonical_name(str(served))
            )
        else:
            raise UserError("--model_path or --speculator_path is needed: what the engine is to serve.")
        self.served_name = canonical_name(served) if served else self.name
        self.title = Path(split_revision(self.served_name)[0]).name
        self.tokenizer_path = tokenizer_path or (self.ours.tokenizer_path if self.ours else None)
        if self.ours:
            self.ours.trust_remote_code = config.trust_remote_code
            self.ours = for_model(self.ours, self.name) if self.name != self.ours.base_name else self.ours
        run = RunFolder(Path(path or "").expanduser())
        usual = run.serving if path and run.plan.exists() else Path("runs", f"{self.title}-serving")
        self.work = WorkFolder(Path(config.work_path or usual))
        self.chat = (self.ours.chat if self.ours else trained_chat(local_folder(path)) if path else {}) | self._chat()
        self._check_model()

    def _chat(self) -> dict[str, object]:
        config, named = self.config, None
        if config.chat_template and not Path(config.chat_template).expanduser().is_file():
            named = load_tokenizer(self.tokenizer_path or self.name, config.trust_remote_code).chat_template
        given = {"chat_template": config.template_text(named), "chat_template_kwargs": config.template_kwargs()}
        given["mm_processor_kwargs"] = config.processor_kwargs()
        return {name: value for name, value in given.items() if value is not None}

    @property
    def converts(self) -> bool:
        is_gguf = self.engine_downloads or ModelFiles.named(self.served_name).gguf_file
        return self.engine.name == "llama.cpp" and not is_gguf

    def _check_model(self) -> None:
        name = self.served_name
        if name.endswith(".gguf") and not ModelFiles.named(name).gguf_file:
            raise UserError(f"There is no file {name}. Give a GGUF file, here or as OWNER/MODEL/FILE.gguf on the hub.")
        if self.converts and name != self.name:
            raise UserError(f"llama.cpp serves GGUF files, and {name} is none. Give such a file as --served_model.")
        if self.converts:
            convertible_tokenizer(name, self.tokenizer_path)
        elif not ModelFiles.named(name).gguf_file:
            load_config(name, self.config.trust_remote_code)

    @cached_property
    def base(self) -> BaseDescription:
        options = BaseOptions(self.name, None, self.tokenizer_path, trust_remote_code=self.config.trust_remote_code)
        return load_description(options, World())

    def candidates(self, export: Path | None = None) -> list[Candidate]:
        """Those with weights first, in case there is no time for all. `export` is the speculator's, if it has one."""
        config, found = self.config, []
        if self.ours and not export:
            found.append(candidate_of(self.ours, OURS, self.engine, self.work))
        elif path := export or config.speculator_path:
            found.append(replace(self._candidate(str(path)), name=OURS))
        found += map(self._candidate, dict.fromkeys(config.candidates))
        if self.served_name != self.name and any(each.first.method == "mtp" for each in found):
            raise UserError(
                "A tuned MTP head is served as a whole model, and no other can be. Leave out --served_model."
            )
        if not self.converts and has_head(self.served_name):
            found.append(OWN_HEAD)
        return [*found, lookup(self.engine)]

    def _candidate(self, name: str) -> Candidate:
        return candidate_named(name, self.engine, self.work, lambda: self.base)

    def deployment(self) -> Deployment:
        config, name, template = self.config, self.served_name, self.chat.get("chat_template")
        settings: dict[str, Any] = {
            "template_file": template and self.work.template(str(template)),
            "template_kwargs": self.chat.get("chat_template_kwargs", {}),
            "processor_kwargs": self.chat.get("mm_processor_kwargs", {}),
            "trust_remote_code": config.trust_remote_code,
            "concurrency": config.concurrency,
        }
        if self.engine_downloads:
            served = Served(name, **settings)
        elif ModelFiles.named(name).gguf_file:
            served = Served(str(downloaded(name)), **settings)
        elif self.converts:
            model = self._exported_base() or self.work.converted(name, "F16", self.tokenizer_path)
            served = Served(model, **settings)
        else:
            folder = downloaded(name)
            model_config = load_config(name, config.trust_remote_code)
            served = Served.named(name, self.tokenizer_path, config=model_config, **settings)
            if served.adapter and split_revision(name)[1]:  # engines take no adapter's revision
                served = replace(served, adapter=replace(served.adapter, path=str(folder)))
        return Deployment(self.engine, served, self.work, config)

    def _exported_base(self) -> str | None:
        """A GGUF export has one, which saves converting the model again."""
        if (path := self.config.speculator_path) and not self.config.model_path:
            folder = local_folder(path).absolute()
            return next((str(x) for x in (folder / BASE_GGUF, folder / "gguf" / BASE_GGUF) if x.is_file()), None)
        return None
