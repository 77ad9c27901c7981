"""SGLang's server."""

from typing import Any

from speculator.drafters import BLOCK_DRAFTERS
from speculator.engines.interface import TOKENS, Engine, Flags, Knobs, given, joined
from speculator.engines.served import NGRAM, Draft, Served

ALGORITHMS = {"mtp": "NEXTN", "llama": "STANDALONE", "dflash2": "DFLASH"}
# Config keys of latent and of sparse attention, whose backends a drafter would inherit and cannot use.
OWN_ATTENTION = "kv_lora_rank", "index_topk", "index_n_heads", "sparse_attention_config"


class Sglang(Engine):
    name, title, program = "sglang", "SGLang", "sglang"
    usual_words = "python", "-m", "sglang.launch_server"
    model_flags = "--model-path", "--model"
    drafting_flags = r"--speculative-(algo.*|draft-model(-path)?|num-steps|eagle-topk|num-draft-tokens)"
    overrides_flag = "--json-model-override-args"

    def request_name(self, served: Served) -> str | None:
        return f"{served.alias or served.model}:{served.adapter.name}" if served.adapter else None

    def with_model(self, served: Served, draft: Draft | None) -> list[str]:
        return [*self.words, f"--model-path={served.model}"]

    def model_settings(self, served: Served, draft: Draft | None) -> Flags:
        has_weights = draft and draft.path and draft.method != "mtp"
        flags = given(
            ("--revision", served.revision),
            ("--dtype", has_weights and sglang_dtype(served.config)),
            ("--served-model-name", served.alias),
            ("--tokenizer-path", served.tokenizer),
            ("--trust-remote-code", served.trust_remote_code),
            ("--chat-template", served.template_file),
            ("--default-chat-template-kwargs", served.template_kwargs),
            ("--mm-process-config", served.processor_kwargs and {"image": served.processor_kwargs}),
            ("--lora-paths", served.adapter and f"{served.adapter.name}={served.adapter.path}"),
        )
        return joined(flags)

    def drafting(self, served: Served, draft: Draft) -> Flags:
        has_weights = draft.path and draft.method != "mtp"
        in_steps = draft.method not in (*BLOCK_DRAFTERS, NGRAM)
        own_attention = any(getattr(served.config, key, None) for key in OWN_ATTENTION)
        flags = given(
            ("--speculative-algorithm", ALGORITHMS.get(draft.method, draft.method.upper())),
            ("--speculative-draft-model-path", has_weights and draft.path),
            ("--speculative-draft-attention-backend", has_weights and own_attention and "triton"),
            ("--speculative-draft-model-quantization", draft.precision),
            ("--speculative-use-rejection-sampling", draft.sampled),
            ("--speculative-num-steps", in_steps and draft.tokens),
            ("--speculative-eagle-topk", in_steps and "1"),
            ("--speculative-num-draft-tokens", draft.tokens + 1),  # it counts the token that the draft starts from
        )
        return joined(flags)

    def knobs(self, draft: Draft, has_gpu: bool) -> Knobs:
        return {
            "tokens": TOKENS,
            "sampled": (False, True) if draft.method in ("eagle3", "mtp") else (),
            "precision": (None, "fp8") if has_gpu and draft.method not in ("mtp", NGRAM) else (),
        }


def sglang_dtype(config: Any) -> str:
    """SGLang would run a float32 drafter in float16, beside a base model in bfloat16."""
    return "float16" if str(config.dtype).removeprefix("torch.") == "float16" else "bfloat16"
