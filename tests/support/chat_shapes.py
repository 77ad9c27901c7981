"""Small chat templates, put together from the ways in which published ones differ."""

from dataclasses import dataclass

from data_fixtures import byte_tokenizer

from fms_fsdp.data.chat_options import set_chat_options

MARKUP = ["<user>", "<bot>", "<tool>", "<call>", "<sys>", "<mull>", "</mull>", "<last>"]
_CALLS = (
    "{% for c in (m.tool_calls or [])[:LIMIT] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}"
)
CHOICES = {
    # What comes first in the chat, and first in a user's turn.
    "system": {
        "first": ("{% if system %}<sys>{{ system }}{% endif %}", ""),
        "moves": ("", "{% if system and loop.last %}{{ system }} {% endif %}"),  # Mistral Nemo
    },
    # What ends an answer, and the tokens at which the model stops.
    "ending": {
        "token": ("<end>", ["<end>"]),
        "line": ("<end>\n", ["<end>"]),
        "next speaker": ("", ["<user>", "<tool>"]),  # GLM
        "another if last": ("{{ '<last>' if loop.last else '<sys>' }}", ["<last>"]),  # gpt-oss
        "open if last": ("{{ '' if loop.last else '<end>' }}", ["<end>"]),
    },
    # The start of a finished answer, and the end of the cue.
    "reasoning": {
        "none": ("{{ m.content }}", ""),
        "kept": ("<mull>{{ m.reasoning_content }}</mull>{{ m.content }}", "<mull>"),
        "last only": (  # Qwen3
            "{% if loop.last %}<mull>{{ m.reasoning_content }}</mull>{% endif %}{{ m.content.split('</mull>')[-1] }}",
            "{% if enable_thinking is false %}<mull></mull>{% endif %}",
        ),
        "cut out": ("{{ m.content.split('</mull>')[-1] }}", "<mull>\n"),  # DeepSeek-R1
        "switch only": ("{{ m.content }}", "{% if enable_thinking is false %}<mull></mull>{% endif %}"),  # SmolLM3
    },
    "calls": {
        "all": _CALLS.replace("LIMIT", ""),
        "first": _CALLS.replace("LIMIT", "1"),  # gpt-oss
        "one": "{{ raise_exception('one') if m.tool_calls and m.tool_calls[1:] }}" + _CALLS.replace("LIMIT", ""),
    },
}


@dataclass(frozen=True)
class Shape:
    system: str = "first"
    ending: str = "token"
    reasoning: str = "none"
    calls: str = "all"

    @property
    def stops(self):
        return CHOICES["ending"][self.ending][1]

    @property
    def text(self):
        (top, in_question), (answer, cue) = CHOICES["system"][self.system], CHOICES["reasoning"][self.reasoning]
        return (
            "{% set system = messages[0].content if messages[0].role == 'system' %}"
            + top
            + "{% for t in tools or [] %}{{ t.function.name }}? {% endfor %}{% for m in messages %}"
            + ("{% if m.role == 'user' %}<user>" + in_question + "{{ m.content }}")
            + "{% elif m.role == 'tool' %}<tool>{{ m.content }}{% elif m.role == 'assistant' %}<bot>"
            + (answer + CHOICES["calls"][self.calls] + CHOICES["ending"][self.ending][0])
            + ("{% endif %}{% endfor %}{% if add_generation_prompt %}<bot>" + cue + "{% endif %}")
        )

    def tokenizer(self, **kwargs):
        return tokenizer_with(self.text, self.stops, **kwargs)


def tokenizer_with(template, stops=(), **kwargs):
    tokenizer = byte_tokenizer(None)
    tokenizer.add_tokens(MARKUP, special_tokens=True)
    tokenizer.chat_template = template
    set_chat_options(tokenizer, kwargs=kwargs, end_tokens=tokenizer.convert_tokens_to_ids(list(stops)))
    return tokenizer
