"""A log's requests become conversations: each answer is trained once, and each conversation is on one side."""

import itertools
import random
import re
from collections import Counter

import pytest
from bot_logs import SYSTEM, call, conversation
from data_fixtures import TOKENIZER, assistant, byte_tokenizer, marked_documents, open_corpus, prepared, settings, user
from data_fixtures import write_jsonl as write

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.conversion import Converter
from fms_fsdp.data.prepare.preparation import prepare, prepare_more, unread_files

THINKER = byte_tokenizer("last_reasoning")
EXAMPLE = SYSTEM, user("q-shot-0?"), assistant("a-shot-0.")
CLOCK = itertools.count()
CLIENTS = {
    "plain": {},
    "drops the reasoning": {"said": lambda text: assistant(text, reasoning_content="hm")},
    "strips the answer": {"said": lambda text: assistant(f"{text}\n")},
    "drops earlier passages": {"sent": lambda m: [*m[:-1], user(f"A passage. {m[-1]['content']}")]},
    "tells the time": {"sent": lambda m: [SYSTEM | {"content": f"It is {next(CLOCK)}."}, *m[1:]]},
    "keeps a window": {"sent": lambda m: [SYSTEM, *m[1:][-3:]]},
    "opens with an example": {"opening": EXAMPLE},
}


def trained(folder, tokenizer=THINKER):
    spans = re.findall("«(.*?)»", "".join(marked_documents(folder, tokenizer)), re.DOTALL)
    return Counter(name for span in spans for name in re.findall(r"a-\w+-\d+", span))


def sides(folder, tokenizer=THINKER):
    """The conversations of which any text is in the training part, and in the held-out one."""
    corpus, found = open_corpus(folder, tokenizer, validation_share=0.4), []
    for part in corpus.part(0), corpus.part(0, held_out=True):
        text = "".join(tokenizer.decode(corpus.read(0, part, number)["tokens"]) for number in range(len(part)))
        found.append(set(re.findall(r"[qa]-(\d+)-", text)))
    return found


def traffic(client, seed, count=40):
    """Conversations of 1 to 12 turns, interleaved, with some requests logged twice."""
    chance = random.Random(seed)
    own = [conversation(number, chance.choice([1, 2, 3, 12]), **CLIENTS[client]) for number in range(count)]
    answers = Counter(f"a-{number}-{turn}" for number, rows in enumerate(own) for turn in range(len(rows)))
    order = [number for number, rows in enumerate(own) for _ in rows]
    chance.shuffle(order)
    rows = [own[number].pop(0) for number in order]
    return [row for row in rows for _ in range(1 + (chance.random() < 0.1))], answers + Counter(
        ["a-shot-0"] * ("example" in client)
    )


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("order", [1, -1])
def test_each_answer_is_trained_once_and_no_conversation_is_split(tmp_path, client, order):
    rows, answers = traffic(client, order)
    summary = prepare(str(write(tmp_path / "log.jsonl", rows[::order])), tmp_path / "out", THINKER, **settings())
    assert trained(tmp_path / "out") == answers and summary.conversations == 40
    training, held_out = sides(tmp_path / "out")
    assert not training & held_out and len(training | held_out) == 40 and 5 < len(held_out) < 30


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("rotation", ["a new file", "appended", "renamed and repeated"])
def test_a_log_that_grows_adds_only_its_new_answers_and_its_conversations_stay_on_their_side(
    tmp_path, client, rotation
):
    (rows, answers), logs, first, second = traffic(client, 2), tmp_path / "logs", tmp_path / "a", tmp_path / "b"
    half, options = len(rows) // 2, DataOptions(str(logs))
    write(logs / "log.jsonl", rows[:half])
    prepare(str(logs), first, THINKER, **settings())
    assert unread_files(options, [first]) == []
    if rotation == "renamed and repeated":
        (logs / "log.jsonl").rename(logs / "log.1.jsonl")
    new = logs / ("next.jsonl" if rotation == "a new file" else "log.jsonl")
    write(new, rows[{"a new file": half, "appended": 0}.get(rotation, half - 9) :])
    assert unread_files(options, [first]) == [new]
    prepare_more(options, second, [first], THINKER, **settings())
    assert trained(first) + trained(second) == answers and unread_files(options, [first, second]) == []
    (training, held_out), (later_training, later_held_out) = sides(first), sides(second)
    assert not (training | later_training) & (held_out | later_held_out) and held_out & later_held_out


def test_requests_are_joined_into_one_document_with_each_answer_as_it_ended(tmp_path):
    rows = conversation("x", 3, opening=())
    rows[0]["response"]["choices"][0]["finish_reason"] = "length"
    turn = "<start>user\nq-x-{0}?<end>\n<start>assistant\n«a-x-{0}.{1}".format
    whole = turn(0, "»<end>\n") + turn(1, "<end>»\n") + turn(2, "<end>»")
    assert prepared(write(tmp_path / "log.jsonl", rows)) == [whole]
    shown, _ = Converter(DataOptions(str(tmp_path / "log.jsonl")), TOKENIZER, **settings()).preview(5)
    assert len(shown) == 1


def test_a_log_of_requests_alone_has_only_its_last_answer_generated(tmp_path):
    rows = [{"request": row["request"]} for row in conversation("x", 3)]
    (document,) = prepared(write(tmp_path / "log.jsonl", rows))
    assert re.findall("«(.*?)<end>»", document) == ["a-x-0.", "a-x-1.", "ok"]


def test_conversations_that_open_alike_are_not_one(tmp_path):
    opening = SYSTEM, user("Hi"), assistant("Hello.")
    rows = [row for n in range(30) for row in (call(list(opening[:2]), "Hello."), *conversation(n, 2, opening))]
    summary = prepare(str(write(tmp_path / "log.jsonl", rows)), tmp_path / "out", THINKER, **settings())
    assert summary.conversations == 30 and "".join(marked_documents(tmp_path / "out", THINKER)).count("«Hello.") == 1


def test_a_data_set_keeps_its_copies_and_its_short_answers(tmp_path):
    chat = [user("a"), assistant("Yes."), user("b"), assistant("Yes.")]
    rows = [{"messages": chat}] * 3 + [{"messages": [user("c"), assistant("Yes.")]}] + [{"prompt": "d"}] * 2
    assert [text.count("«") for text in prepared(write(tmp_path / "chats.jsonl", rows))] == [2, 2, 2, 1, 1, 1]


def test_rows_that_arrive_while_a_log_is_read_are_left_for_later(tmp_path):
    rows, log = conversation("x", 2) + conversation("y", 2), tmp_path / "log.jsonl"
    converter = Converter(DataOptions(str(write(log, rows[:2]))), TOKENIZER, **settings())
    found = converter.conversations([log])
    assert len(list(converter.records([write(log, rows)], found))) == 2
