"""A byte-level tokenizer, chat templates in the shapes that real models use, and ways to make and read data."""

import json

import pyarrow as pa
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.mesh import World

END, START, BOS = 0, 1, 2
VOCAB_SIZE = 1000
_CUE = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
_TURN = "<start>{{ m.role }}\n{{ m.content }}<end>\n"
TEMPLATES = {
    "chatml": "{% for m in messages %}" + _TURN + "{% endfor %}" + _CUE,
    # Llama 3: its own BOS token and trimmed content. Early releases cue an answer whether asked to or not.
    "always_cues": "<bos>{% for m in messages %}<start>{{ m.role }}\n{{ m.content | trim }}<end>{% endfor %}"
    "{{ '<start>assistant\n' }}",
    # Mistral: no header for the assistant, and the system message moves to the last turn if that is the user's.
    "brackets": "<bos>{% for m in messages %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/Q]"
    "{% elif m.role == 'assistant' %}{{ m.content }}<end>{% endif %}{% endfor %}",
    # Gemma: the user and the model only.
    "two_roles": "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('no such role') }}{% endif %}" + _TURN + "{% endfor %}" + _CUE,
    # Phi-3: a finished chat gets a token of its own.
    "closes_chat": "{% for m in messages %}" + _TURN + "{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% else %}<bos>{% endif %}",
    # Qwen3: reasoning is shown in the last turn only, and tools have markup.
    "last_reasoning": "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<start>{{ m.role }}\n{% if m.role == 'assistant' and loop.last and m.reasoning_content %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}<end>\n{% endfor %}" + _CUE,
    # DeepSeek-R1: the prompt opens the reasoning, and no finished turn shows it.
    "strips_reasoning": "{% for m in messages %}<start>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n<think>\n{% endif %}",
    # Models that see images: content is a list of parts.
    "parts": "{% for m in messages %}<start>{{ m.role }}\n{% for part in m.content %}{{ part.text }}{% endfor %}<end>\n"
    "{% endfor %}" + _CUE,
}


def byte_tokenizer(template="chatml", adds_bos=False, extra=()):
    specials = ["<end>", "<start>", "<bos>"]
    symbols = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", bos_token="<bos>", chat_template=TEMPLATES.get(template)
    )


TOKENIZER = byte_tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def exchange(question, answer):
    """How `marked_documents` shows a question and its answer under the default template."""
    return f"<start>user\n{question}<end>\n<start>assistant\n«{answer}<end>»"


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_foreign(path, documents, column="tokens", new=pa.ipc.new_file):
    """A shard as fms-fsdp's tools write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema({column: pa.uint32()})
    with new(str(path), schema) as writer:
        for tokens in documents:
            writer.write_batch(pa.record_batch([pa.array(tokens, pa.uint32())], schema=schema))
    return path


def open_corpus(folder, tokenizer=TOKENIZER, **options):
    return Corpus(DataOptions(str(folder), **options), tokenizer, VOCAB_SIZE, folder.parent / "index")


def answer_ok(prompts, first):
    return [[*TOKENIZER.encode("ok"), END] for _ in prompts]


def settings(**changes):
    return {"answer": answer_ok, "answerer_identity": "a", "context_length": 4096, "world": World(), **changes}


def stored(folder):
    """Every document under a folder, read with pyarrow alone."""
    readers = [pa.ipc.open_file(path) for path in sorted(folder.glob("[!.]*/*.arrow"))]
    return [reader.get_batch(n).to_pydict() for reader in readers for n in range(reader.num_record_batches)]


def marked_documents(folder, tokenizer=TOKENIZER):
    """Each document as text with its trained spans in « », less any line end after the last."""
    texts = []
    for document in stored(folder):
        mask = [False, *document.get("mask", [True] * len(document["tokens"])), False]
        ids = []
        for before, now, token in zip(mask, mask[1:], [*document["tokens"], None]):
            ids += tokenizer.encode("«" if now else "»", add_special_tokens=False) if before != now else []
            ids += [] if token is None else [token]
        texts.append(tokenizer.decode(ids).removesuffix("\n"))
    return texts


def prepared(source, tokenizer=TOKENIZER, **changes):
    output = source.parent / "out"
    prepare(str(source), output, tokenizer, **settings(**changes))
    return marked_documents(output, tokenizer)
