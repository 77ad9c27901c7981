"""`vllm serve`."""

from dataclasses import replace
from typing import Any, Self

from speculator.engines.interface import MATCHES, TOKENS, Engine, Flags, Knobs, given, joined
from speculator.engines.served import NGRAM, Draft, Served

METHODS = {"mlp": "mlp_speculator", "llama": "draft_model", "dflash2": "dflash"}
# Only its V2 runner has DSpark and DFlash2.
V2_RUNNER = "VLLM_USE_V2_MODEL_RUNNER=1"
ENVIRONMENT = {"dspark": V2_RUNNER, "dflash2": V2_RUNNER, "arctic": "ARCTIC_INFERENCE_ENABLED=1"}
LORA_RANKS = 16, 32, 64, 128, 256, 320, 512
LONGEST_MATCH = 8


class Vllm(Engine):
    name, title, program = "vllm", "vLLM", "vllm"
    usual_words = "vllm", "serve"
    model_flags = ("--model",)
    drafting_flags = r"-sc|--spec(ulative-config.*|-method|-model|-tokens)"
    overrides_flag = "--hf-overrides"

    def _parts(self) -> tuple[list[str], list[str]]:
        """The words up to `serve`, which users may leave out, and those after it."""
        words = list(self.words)
        if "serve" not in words:
            words.insert(next((n for n, word in enumerate(words) if word.startswith("--")), len(words)), "serve")
        return words[: words.index("serve") + 1], words[words.index("serve") + 1 :]

    def taking_model(self) -> tuple[Self, str | None]:
        program, rest = self._parts()
        if rest and not rest[0].startswith("-"):
            return replace(self, words=(*program, *rest[1:])), rest[0]
        return super().taking_model()

    def with_model(self, served: Served, draft: Draft | None) -> list[str]:
        program, rest = self._parts()
        variable = ENVIRONMENT.get(draft.method) if draft else None
        return [*(["env", variable] if variable else []), *program, served.model, *rest]

    def model_settings(self, served: Served, draft: Draft | None) -> Flags:
        yield from joined(given(("--revision", served.revision)))
        yield from given(
            ("--served-model-name", served.alias),
            ("--tokenizer", served.tokenizer),
            ("--trust-remote-code", served.trust_remote_code),
            ("--chat-template", served.template_file),
            ("--default-chat-template-kwargs", served.template_kwargs),
            ("--mm-processor-kwargs", served.processor_kwargs),
        )
        if adapter := served.adapter:
            yield from given(
                ("--enable-lora", True),
                ("--lora-modules", {"name": adapter.name, "path": adapter.path}),
                ("--max-lora-rank", next((rank for rank in LORA_RANKS if rank >= adapter.rank), adapter.rank)),
            )

    def drafting(self, served: Served, draft: Draft) -> Flags:
        options: dict[str, Any] = {
            "method": METHODS.get(draft.method, draft.method),
            "model": draft.method != "mtp" and draft.path,
            "num_speculative_tokens": draft.tokens,
            "prompt_lookup_min": draft.ngram,
            "prompt_lookup_max": draft.ngram and LONGEST_MATCH,
            "draft_sample_method": draft.sampled and "probabilistic",
            "quantization": draft.precision,
        }
        return given(("--speculative-config", {name: value for name, value in options.items() if value}))

    def knobs(self, draft: Draft, has_gpu: bool) -> Knobs:
        if draft.method == NGRAM:
            return {"ngram": MATCHES, "tokens": TOKENS}
        quantizes = has_gpu and draft.method not in ("mtp", "mlp")
        return {"tokens": TOKENS, "sampled": (False, True), "precision": (None, "fp8") if quantizes else ()}
