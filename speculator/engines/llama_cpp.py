"""llama.cpp's `llama-server`. Its models are GGUF files, in which any adapter is merged."""

from typing import ClassVar

import psutil

from speculator.engines.interface import MATCHES, TOKENS, Engine, Flags, Knobs, flag_name, given
from speculator.engines.served import NGRAM, Draft, Served

THRESHOLDS = 0.0, 0.4, 0.6, 0.8
USUAL_SLOTS = 4


class LlamaCpp(Engine):
    name, title, program = "llama.cpp", "llama.cpp", "llama-server"
    usual_words = ("llama-server",)
    model_flags = "--model", "-m"
    drafting_flags = (
        r"-md|-hfr?d|--model-draft|--hf-repo-draft|--draft(-n|-max|-p-min)?"
        r"|--spec-(type|default|synth-.*|ngram-.*|draft-(model|hf|n-max|p-min))"
    )
    synonyms: ClassVar[dict[str, str]] = {"-np": "--parallel", "--chat-template": "--chat-template-file"}

    @property
    def downloads_model(self) -> bool:
        return not {"--hf-repo", "-hf", "-hfr"}.isdisjoint(map(flag_name, self.words))

    def request_name(self, served: Served) -> str | None:
        return None

    def with_model(self, served: Served, draft: Draft | None) -> list[str]:
        return [*self.words, *([] if self.downloads_model else ["--model", served.model])]

    def model_settings(self, served: Served, draft: Draft | None) -> Flags:
        return given(
            ("--jinja", bool(served.template_file)),
            ("--chat-template-file", served.template_file),
            ("--chat-template-kwargs", served.template_kwargs),
            ("--parallel", served.concurrency > USUAL_SLOTS and served.concurrency),
        )

    def drafting(self, served: Served, draft: Draft) -> Flags:
        drafts = draft.method != NGRAM
        kinds = [f"draft-{'simple' if draft.method == 'llama' else draft.method}"] * drafts
        return given(
            ("--model-draft", draft.path),
            ("--spec-type", ",".join(kinds + ["ngram-simple"] * bool(draft.ngram))),
            ("--spec-draft-n-max", drafts and draft.tokens),
            ("--spec-draft-p-min", drafts and f"{draft.threshold:g}"),  # whose default differs between builds
            ("--spec-draft-sampling", draft.sampled and "probabilistic"),
            ("--spec-draft-threads", draft.threads),
            ("--spec-ngram-simple-size-n", draft.ngram),
            # It drops a draft that is shorter than the match.
            ("--spec-ngram-simple-size-m", draft.ngram and max(draft.tokens, draft.ngram)),
            ("--metrics", True),
        )

    def knobs(self, draft: Draft, has_gpu: bool) -> Knobs:
        if draft.method == NGRAM:
            return {"ngram": MATCHES, "tokens": TOKENS[1:]}
        cores = psutil.cpu_count(logical=False) or 1
        return {
            "threshold": THRESHOLDS,
            "precision": (None, "Q8_0", "Q4_0") if draft.path else (),
            "tokens": TOKENS,
            "sampled": (False, True),
            "ngram": (None, *MATCHES[2::-1]),
            "threads": (None, *(cores // share for share in (2, 4) if cores >= share and not has_gpu)),
        }
