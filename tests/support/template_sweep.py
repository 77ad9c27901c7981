"""Checks chats against `apply_chat_template`, turn by turn. For a folder of published templates:

python tests/support/template_sweep.py FOLDER [--show]
"""

import argparse
import collections
import re
from dataclasses import replace
from pathlib import Path

from data_fixtures import assistant, byte_tokenizer, user

from fms_fsdp.data.chat.template import Template
from fms_fsdp.data.chat_options import set_chat_options
from fms_fsdp.data.read.bad_rows import BadRow
from fms_fsdp.data.rows.examples import Chat

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "_S"}
# A template comes without its tokenizer. These are where the published models stop, by how their names look.
STOPS = (
    r"<\|(im_end|eot|eo[tm]_id|return|call|END_OF_TURN_TOKEN|assistant_end|tools_suffix|role_end|ifm\|im_end)\|>"
    r"|<\|(content_model_end_sampling|end_of_msg)\|>|<end_of_(turn|utterance)>|<turn\|>|<\|tool_response>|</assistant>"
    r"|<｜(end▁of▁sentence|hy_eos:\w+)｜>|<seed:eos>|<end_of_sentence>|\[e~\[|<SPECIAL_12>|<sep>|</s>",
    r"<\|(calls)\|>",
    r"<\|(end|end_of_text|message_sep)\|>",
    r"<\|(user|observation)\|>",
)
MARKUP = r"<\|[\w|:]+\|?>|<\w+\|>|<｜[^<>]+｜>|</?(?:seed:|mm:)?\w+>|\[/?[A-Z_]+\]|\[e~\["


def call(*ports, content="", **fields):
    functions = {f"call0000{port[-1]}": {"name": "tide", "arguments": {"port": port}} for port in ports}
    calls = [{"id": name, "type": "function", "function": function} for name, function in functions.items()]
    return assistant(content, tool_calls=calls, **fields)


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": f"call0000{content[-1]}", "name": "tide"}


def reasoned(number):
    return assistant(f"_A{number}", reasoning_content=f"_R{number}")


# What others write is marked _S, _Q and _T, and what the model writes _A, _R and _P.
Q1, Q2, A1, A2 = user("_Q1"), user("_Q2"), assistant("_A1"), assistant("_A2")
CHATS = {
    "one turn": Chat([Q1, A1]),
    "system": Chat([SYSTEM, Q1, A1, Q2, A2, user("_Q3"), assistant("_A3")]),
    "reasoning": Chat([SYSTEM, Q1, reasoned(1), Q2, reasoned(2)]),
    "thinking on": Chat([Q1, reasoned(1), Q2, A2], kwargs={"enable_thinking": True, "thinking": True}),
    "thinking off": Chat([Q1, A1, Q2, A2], kwargs={"enable_thinking": False, "thinking": False}),
    "tools unused": Chat([SYSTEM, Q1, A1, Q2, A2], TOOLS),
    "call": Chat([SYSTEM, Q1, call("_P1"), result("_T1"), A1, Q2, call("_P2"), result("_T2"), A2], TOOLS),
    "parallel calls": Chat([Q1, call("_P1", "_P2"), result("_T1"), result("_T2"), A1], TOOLS),
    "reasoned call": Chat([Q1, call("_P1", reasoning_content="_R2"), result("_T1"), reasoned(1), Q2, A2], TOOLS),
    "text and call": Chat([Q1, call("_P1", content="_A2"), result("_T1"), A1], TOOLS),
}


def published_tokenizer(text):
    """Bytes, and the template's markup as special tokens. With the tokens at which the model stops."""
    tokenizer = byte_tokenizer(None)
    tokenizer.chat_template, source = text, text
    text += served(tokenizer, CHATS["call"], None, False) or ""  # some put their tokens together from pieces
    found = ({match[0] for match in re.finditer(pattern, text)} for pattern in STOPS)
    stops = {"<end>", *next(filter(None, found), ())}
    tokenizer.add_tokens(sorted({*re.findall(MARKUP, text), *stops}), special_tokens=True)
    set_chat_options(tokenizer, source, end_tokens=tokenizer.convert_tokens_to_ids(sorted(stops)))
    return tokenizer, stops


def served(tokenizer, chat, turns, cue):
    """What a server makes of the first turns. None if the template refuses them, or leaves out the question."""
    messages = [m | dict.fromkeys(("reasoning", "thinking"), m["reasoning_content"]) if "reasoning_content" in m else m
                for m in chat.messages[:turns]]  # fmt: skip
    try:
        text = tokenizer.apply_chat_template(
            messages, chat.tools, add_generation_prompt=cue, tokenize=False, **chat.kwargs
        )
    except Exception:
        return None
    return text if "_Q" in text else None


def trained_turns(template, chat):
    return [(r.text[:start], r.text[start:stop]) for r in template.renderings(chat) for start, stop in r.spans]


def faults(tokenizer, template, chat, stops):
    """What is wrong with the context or the mask of each turn."""
    turns, misfits = trained_turns(template, chat), " ".join(template.misfits(chat))
    numbers = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
    wanted = [mark for number in numbers for mark in re.findall(r"_[ARP]\d", str(chat.messages[number]))]
    got = re.findall(r"_[ARPSQT]\d?\b", " ".join(written for _, written in turns))
    lost = set(wanted) - set(got)
    if "reasoning while" in misfits:
        lost = {mark for mark in lost if mark[1] != "R"}
    if (
        lost - ({"_A2"} if "text beside a call" in misfits else set())
        or set(got) - set(wanted)
        or len(set(got)) < len(got)
    ):
        yield f"trains {got}"
    for _, written in turns:
        if sum(map(written.count, stops)) != 1 or not written.endswith(tuple(stops)):
            yield f"does not stop with its first end token: {written!r}"
    if len(turns) != len(numbers) and "parallel calls" not in misfits:
        yield f"has {len(turns)} trained turns"
    for number, (prompt, written) in zip(numbers if len(turns) == len(numbers) else (), turns):
        expected, finished = served(tokenizer, chat, number, True), served(tokenizer, chat, number + 1, False)
        # A server cannot have served a chat that the template refuses, so that may have been rewritten.
        if expected is not None and prompt != expected and served(tokenizer, chat, None, False) is not None:
            yield f"context {prompt[-150:]!r}, not {expected[-150:]!r}"
        marks = re.findall(r"_[ARP]\d", str(chat.messages[number]))
        if "tool_calls" not in chat.messages[number]:
            yield from history_faults(tokenizer, template, chat, number, written)
        if finished and finished.startswith(prompt) and all(m in finished[len(prompt) :] and m in got for m in marks):
            rest = finished[len(prompt) :]
            if not (rest.startswith(written) or written.startswith(rest.rstrip())):
                yield f"trains {written!r}, not {rest!r}"


def history_faults(tokenizer, template, chat, number, written):
    """Had the model written this turn, the next prompt is a server's, with or without a reasoning parser."""
    before, logged = chat.before(number), chat.messages[number]
    own = template.read_reply(before, tokenizer.encode(written, add_special_tokens=False))
    unparsed = written[: written.index(logged["content"]) + len(logged["content"])]
    messages = own, logged, assistant(logged["content"]), assistant(unparsed[max(unparsed.find("<think>"), 0) :])
    got, *allowed = (
        served(tokenizer, replace(before, messages=[*before.messages, message, user("_Q9")]), None, True)
        for message in messages
    )
    if got not in allowed:
        yield f"history {str(got)[-150:]!r}, not {str(allowed[0])[-150:]!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--show", action="store_true", help="print the trained text of each template")
    parser.add_argument("--only", default="", help="a pattern for the templates' names")
    arguments, counts, shown = parser.parse_args(), collections.Counter(), collections.defaultdict(list)
    for path in sorted(path for path in arguments.folder.rglob("*.jinja") if re.search(arguments.only, path.name)):
        tokenizer, stops = published_tokenizer(path.read_text(encoding="utf-8"))
        template, problems, lines = Template(tokenizer), collections.defaultdict(list), {}
        for name, chat in CHATS.items():
            try:
                found = [f"WRONG: {fault}" for fault in faults(tokenizer, template, chat, stops)][:1]
                for prompt, written in trained_turns(template, chat) if arguments.show else ():
                    cue = re.split(r"_[QT]\d", prompt)[-1][-45:]
                    lines[re.sub(r"(_[ARP]|call0000)\d", r"\1", f"{cue}⟦{written}⟧")] = None
            except BadRow as fault:
                found = [f"refused: {fault}"]
            counts[found[0].partition(":")[0] if found else "right"] += 1
            for problem in found:
                problems[problem].append(name)
        counts["templates"] += 1
        shown[tuple(lines)].append(path.stem)
        for problem, names in problems.items():
            print(f"{path.stem} ({'all' if len(names) == len(CHATS) else ', '.join(names)}) {problem}")
    for lines, names in shown.items() if arguments.show else ():
        print("#", *names, *(f"\n  {line!r}" for line in lines))
    print(dict(counts))


if __name__ == "__main__":
    main()
