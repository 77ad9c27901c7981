"""Tiny random multimodal models, each with its real processor and a template of its own kind, and pictures for them."""

import base64
import io
import json

import numpy as np
import torch
from PIL import Image
from tiny_architectures import GQA, MROPE, QVIS, SPECS, VIS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from fms_fsdp.base.loading.towers import _processor

V = 304
TEXT = dict(GQA, vocab_size=V, num_hidden_layers=4, hidden_size=128)
CLIP = dict(VIS, image_size=28, patch_size=14)
# Each has tokens 5 to 8 for its own marks.
KINDS = {
    "qwen3_vl": {
        "config": dict(
            SPECS["qwen3_vl"][1],
            vision_config=dict(QVIS, deepstack_visual_indexes=[0, 1], patch_size=4),
            text_config=dict(TEXT, rope_parameters=MROPE),
        ),
        "marks": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "shown": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        | {"size": {"shortest_edge": 256, "longest_edge": 2048}},
    },
    "gemma3": {
        "config": dict(
            SPECS["gemma3"][1],
            vision_config=dict(CLIP, image_size=56),
            mm_tokens_per_image=16,
            text_config=SPECS["gemma3"][1]["text_config"]
            | TEXT
            | {"layer_types": ["sliding_attention", "full_attention"] * 2},
        ),
        "marks": ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<unused>"],
        "shown": "<start_of_image>",
        "named": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}},
        "processor": {"image_seq_length": 16},
    },
    "llava": {
        "config": {"vision_config": CLIP | {"num_hidden_layers": 2}, "text_config": TEXT | {"model_type": "llama"}}
        | {"image_token_index": 5},
        "marks": ["<image>", "<a>", "<b>", "<c>"],
        "shown": "<image>\n",
        "images": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 28}, "crop_size": 28},
        "processor": {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
    },
    "idefics3": {  # SmolVLM's
        "config": {"vision_config": CLIP | {"image_size": 56}, "text_config": TEXT | {"model_type": "llama"}}
        | {"image_token_id": 5, "scale_factor": 2, "pad_token_id": 0},
        "marks": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "shown": "<image>",
        "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 112}}
        | {"max_image_size": {"longest_edge": 56}},
        "processor": {"image_seq_len": 4},
    },
}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{% if p.type == 'image' %}{{ SHOWN }}{% else %}{{ p.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_seeing(kind, folder):
    spec = KINDS[kind]
    special = ["<|end|>", "<|start|>", "<x>", "<y>", "<z>", *spec["marks"]]
    special += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    template = TEMPLATE.replace("SHOWN", json.dumps(spec["shown"]))
    named = {"eos_token": "<|end|>", "pad_token": "<x>", "extra_special_tokens": spec.get("named", {})}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["images"]))
    (folder / "processor_config.json").write_text(json.dumps(spec.get("processor", {})))
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(spec["config"])), tie_word_embeddings=False)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and "language" not in name and "text_model" not in name:
                weight.normal_(std=0.1)  # or the image would hardly matter
        model.lm_head.weight[2 : len(special)] = model.lm_head.weight[len(symbols) :] = 0
    model.save_pretrained(folder)
    return str(folder)


def stock(folder):
    """transformers' model and processor."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return model, _processor(folder, False)[0]


def picture(seed, size=(40, 24), format="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), format)
    return file.getvalue()


def part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def text(words):
    return {"type": "text", "text": words}


def stock_inputs(processor, messages):
    """As vLLM makes them of a request."""
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"] if "image_url" in p]
    images = [Image.open(io.BytesIO(base64.b64decode(p["image_url"]["url"].split(",")[1]))) for p in parts]
    plain = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    prompt = processor.tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
    return processor(text=[prompt], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
