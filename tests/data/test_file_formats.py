import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_fixtures import (
    END,
    TOKENIZER,
    assistant,
    exchange,
    marked_documents,
    prepared,
    settings,
    stored,
    user,
    write_foreign,
    write_jsonl,
)

from fms_fsdp.data.options import DataOptions
from fms_fsdp.data.prepare.conversion import Converter
from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.prompts import Prompt, read_prompts
from fms_fsdp.data.read.text import TEXT_PIECE
from fms_fsdp.data.rows.columns import DEEPEST_CHAT, LONGEST_CHAT
from fms_fsdp.data.rows.records import read_records
from fms_fsdp.errors import UserError

PAIRS = [("Où est le café, svp?", 'Près du "lac"; là.'), ("Two\nlines", "7")]
ROWS = [{"Question": question, "Answer": answer} for question, answer in PAIRS]
EXPECTED = [exchange(*pair) for pair in PAIRS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("Question", "Answer"), *PAIRS])
    return text.getvalue()


def binary(write):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue().to_pybytes()


def arrow(new):
    def write(rows, sink):
        with new(sink, rows.schema) as writer:
            writer.write(rows)

    return binary(write)


FILES = {
    "a.jsonl": JSON_LINES.encode(),
    "windows.JSONL": ("\n" + JSON_LINES).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "lines.json": JSON_LINES.encode(),
    "array.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "a.csv": table().encode(),
    "a.tsv": table("\t").encode(),
    "spreadsheet.csv": f"sep=;\nMy export;;\n;;\n{table(';')};;\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": table().replace("\n", "\r").encode(),
    "joined.csv": table().replace('"Two', '\ufeffQuestion, Answer\n"Two').encode(),
    "a.parquet": binary(pq.write_table),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert prepared(tmp_path / name) == EXPECTED


QA = [exchange("q", "a")]
SHAPES = [
    ({"MESSAGES": [{"Role": "User", "Content": "q"}, assistant("a")], "prompt": "q", "tokens": 7}, QA),
    ({"messages": json.dumps([user("q"), assistant("a")])}, QA),
    ({"messages": [user([{"type": "text", "text": "q"}]), assistant([{"type": "text", "text": "a"}])]}, QA),
    ({"messages": [user("q")], "response": "a"}, QA),
    ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, QA),
    ([user("q"), assistant("a")], QA),
    ({"instruction": "q", "input": "", "output": "a", "text": None}, QA),
    ({"instruction": "q", "input": "i", "output": "a"}, [exchange("q\n\ni", "a")]),
    ({"instruction": "q", "instances": [{"output": "a"}, {"input": "i", "output": 2}]}, [*QA, exchange("q\n\ni", 2)]),
    ({"input": "q", "output": "a"}, QA),
    ({"prompt": "q", "completion": "a"}, QA),
    ({"prompt": [user("q")], "completion": [assistant("a")]}, QA),
    ({"system": "s", "question": "q", "response": "a"}, ["<start>system\ns<end>\n" + QA[0]]),
    ({"prompt": "q", "completion": " "}, [exchange("q", "ok")]),
    ("q", [exchange("q", "ok")]),
    ({"turns": ["q", "r"]}, [exchange("q", "ok") + "\n" + exchange("r", "ok")]),
    ({"text": "t", "url": "u"}, ["«t<end>»"]),
    ({"story": "t"}, ["«t<end>»"]),
    ({"input_ids": [*TOKENIZER.encode("ab"), 9], "attention_mask": [1, 1, 0]}, ["«ab<end>»"]),
    ({"input_ids": TOKENIZER.encode("ab"), "labels": [-100, 5]}, ["a«b»"]),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_shapes(tmp_path, row, expected):
    assert prepared(write_jsonl(tmp_path / "a.jsonl", [row])) == expected


def test_a_doubt_lists_the_columns_and_col_name_settles_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "t", "prompt": "q", "Reply": "a"}])
    with pytest.raises(UserError, match=r"(?s)--col_name.*line 1.*text, prompt, Reply"):
        prepared(path)
    with pytest.raises(UserError, match=r"(?s)--col_name=nope.*text, prompt, Reply"):
        prepared(path, col_name="nope")
    assert prepared(path, col_name="Text") == ["«t<end>»"]
    assert prepared(path, col_name="prompt,reply") == QA
    assert prepared(path, col_name="text", regenerate=True) == [exchange("t", "ok")]


TEXTS = ["«One.<end>»", "«Two.<end>»"]
QAS = [exchange("Q1", "A1"), exchange("Q2", "A2")]
EASILY_MISREAD = {
    "columns.json": ('{"prompt": ["Q1", "Q2"], "response": ["A1", "A2"]}', QAS),
    "texts.json": ('{"text": ["One.", "Two."]}', TEXTS),
    "noted.json": ('{"version": 1, "tags": ["x"], "text": ["One.", "Two."]}', TEXTS),
    "splits.json": ('{"train": {"text": ["One.", "Two."]}, "test": {"text": ["No."]}}', TEXTS),
    "wrapped.json": ('{"questions": [{"question": "Q1", "answer": "A1"}, {"question": "Q2", "answer": "A2"}]}', QAS),
    "labelled.json": ('{"a": {"text": "One."}, "b": {"text": "Two."}}', TEXTS),
    "chat.json": (json.dumps([user("Q1"), assistant("A1")]), QAS[:1]),
    "row.json": (json.dumps({"messages": [user("Q1"), assistant("A1")], "items": [1]}), QAS[:1]),
    "halves.json": (json.dumps({"prompt": [user("Q1")], "completion": [assistant("A1")]}), QAS[:1]),
    "tagged.json": ('{"text": "One.", "tags": ["a", "b"]}', TEXTS[:1]),
    "turns.json": ('{"turns": ["q", "r"]}', [exchange("q", "ok") + "\n" + exchange("r", "ok")]),
    "ids.json": (json.dumps(TOKENIZER.encode("One.")), TEXTS[:1]),
    "nan.jsonl": ('{"instruction": "Q1", "input": NaN, "output": "A1", "category": NaN}', QAS[:1]),
    "role.jsonl": ('{"role": "user", "prompt": "Q1", "answer": "A1"}', QAS[:1]),
    "install-instructions.md": ("One.\nTwo.", ["«One.\nTwo.<end>»"]),
    "frequent-questions.txt": ("One.\nTwo.", ["«One.\nTwo.<end>»"]),
    "padded.csv": ('prompt, answer\nQ1, "A1"\n Q2 , A2\n', QAS),
    "indented.csv": ("prompt,answer\nif x:,  pass\n", [exchange("if x:", "  pass")]),
    "titled.csv": ("Exported,today\n\nprompt,answer\nQ1,A1\n", QAS[:1]),
    "titled_column.csv": ("My texts\n\ntext\nOne.\nTwo.\n", TEXTS),
    "remarks.csv": ("# Exported: today\n# Rows: 2\ntext\nOne.\nTwo.\n", TEXTS),
    "separator.csv": ("sep=;\ntext\nOne, two.\n", ["«One, two.<end>»"]),
    "fenced.tsv": ("```tsv\nprompt\tanswer\nQ1\tA1\n```\n", QAS[:1]),
    "fenced_prompts.txt": ("```\nq\n```\n", [exchange("q", "ok")]),
    "fence_in_a_cell.csv": ('text\n"a\n```\nb"\n', ["«a\n```\nb<end>»"]),
    "later_header.csv": ("text,id\nOne.,1\nprompt,answer\n", [TEXTS[0], "«prompt<end>»"]),
    "code.tsv": ('prompt\tanswer\nQ1\t"if x:\n\tpass"\n', [exchange("Q1", "if x:\n\tpass")]),
    "brackets.csv": ('prompt,answer\n"[1, 2]",[{}]\n', [exchange("[1, 2]", "[{}]")]),
}


@pytest.mark.parametrize("name", EASILY_MISREAD)
def test_files_that_are_easily_misread(tmp_path, name):
    content, expected = EASILY_MISREAD[name]
    (tmp_path / name).write_text(content)
    assert prepared(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "texts", "doubt"),
    [
        ("a.tsv", 'text\n"To be\nor not\n12"\n"a\nb"\n', ["To be\nor not\n12", "a\nb"], "line 2, opens a quote"),
        ("a.csv", "text,id\nOne,1\nTwo\nThree\n", ["One", "Two", "Three"], "line 3, has fewer cells"),
    ],
)
def test_a_table_that_has_another_reading_says_so_once(tmp_path, caplog, name, content, texts, doubt):
    (tmp_path / name).write_text(content)
    assert [record.example.text for record in read_records(tmp_path / name)] == texts
    assert len(caplog.messages) == 1 and f"{name}, {doubt}" in caplog.text


def test_a_count_of_tokens_is_not_taken_for_tokens(tmp_path):
    pq.write_table(pa.table({"text": ["One.", "Two."], "tokens": [5, 5]}), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet") == TEXTS


def test_a_byte_that_is_not_utf8_costs_its_own_line_only(tmp_path):
    lines = [f"Line {number} of a text that is longer than a piece.\n".encode() for number in range(1, 12_001)]
    (tmp_path / "a.txt").write_bytes(b"".join([*lines[:9000], b"caf\xe9\n", *lines[9001:]]))
    records = list(read_records(tmp_path / "a.txt"))
    assert [record.place for record in records if record.fault] == ["line 9001"]
    kept = "".join(record.example.text for record in records if record.example)
    assert kept.encode() == b"".join(lines[:9000] + lines[9001:])


def texts_to_tokenize(path):
    return (record.example.text for record in Converter(DataOptions(str(path)), TOKENIZER, None).records([path]))


def test_a_huge_text_reaches_the_tokenizer_in_the_pieces_of_a_text_file(tmp_path):
    text = "word " * 150_000 + "a line\n" * 100_000
    (tmp_path / "a.txt").write_text(text)
    paths = tmp_path / "a.txt", write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
    of_file, of_row = map(list, map(texts_to_tokenize, paths))
    assert of_row == of_file and "".join(of_row) == text and max(map(len, of_row)) == 2 * TEXT_PIECE


HUGE = "ab, c; " * 600_000


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.txt", "%s"), ("a.jsonl", '{"text": "%s"}\n'), ("a.json", '[{"text": "%s"}]'), ("a.csv", 'text\n"%s"\n')],
)
def test_reading_a_huge_line_takes_a_few_times_its_size(tmp_path, name, template):
    (tmp_path / name).write_text(template % HUGE)
    tracemalloc.start()
    sizes = list(map(len, texts_to_tokenize(tmp_path / name)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == len(HUGE) and max(sizes) == 2 * TEXT_PIECE
    # The csv module keeps a cell at four bytes a character, in a buffer that doubles.
    assert peak < (4 + 8 * (name == "a.csv")) * len(HUGE)


def test_a_huge_prompt_never_reaches_the_tokenizer(tmp_path):
    with pytest.raises(UserError, match="over 2,097,152 characters"):
        read_prompts(str(write_jsonl(tmp_path / "a.jsonl", [{"text": HUGE}])))


@pytest.mark.parametrize("depth", [DEEPEST_CHAT // 2, DEEPEST_CHAT, 400, 900, 5000])
def test_deep_nesting_is_a_bad_row_wherever_it_lies(tmp_path, depth):
    nest = '{"a":' * depth + "1" + "}" * depth
    rows = [
        {"messages": [user("q"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": "NEST"}}])]},
        {"messages": [user("q"), assistant("a")], "tools": [{"name": "f", "parameters": "NEST"}]},
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row).replace('"NEST"', nest) + "\n" for row in rows))
    if depth < DEEPEST_CHAT:
        assert len(prepared(tmp_path / "a.jsonl")) == 2
    else:
        with pytest.raises(UserError, match="2 × the row is nested too deeply"):
            prepared(tmp_path / "a.jsonl")


def test_a_huge_chat_is_a_bad_row(tmp_path):
    huge = "x" * LONGEST_CHAT
    call = {"function": {"name": "f", "arguments": {"a": huge}}}
    rows = [{"prompt": huge}, {"messages": [user("q"), assistant("", tool_calls=[call])]}]
    faults = [str(record.fault) for record in read_records(write_jsonl(tmp_path / "a.jsonl", rows))]
    assert faults == ["is a chat of over 2,097,152 characters"] * 2


def test_token_ids_as_lists_and_in_the_stream_format(tmp_path):
    documents = [[10], [], [11, 12]]
    pq.write_table(pa.table({"tokens": documents}), tmp_path / "lists.parquet")
    for path in tmp_path / "lists.parquet", write_foreign(tmp_path / "s.arrow", documents, new=pa.ipc.new_stream):
        prepared(path)
        assert stored(tmp_path / "out") == [{"tokens": [10, END]}, {"tokens": [11, 12, END]}]
    with pytest.raises(UserError, match=r"a\.jsonl, line 2, .*outside the vocabulary"):
        prepared(write_jsonl(tmp_path / "a.jsonl", [{"tokens": [5]}, {"tokens": [5, 5000]}]))


def test_a_text_file_is_running_text_unless_it_is_said_to_list_prompts(tmp_path, monkeypatch):
    for name in "notes.txt", "my_prompts.txt":
        (tmp_path / name).write_bytes("é\r\n\r\nb".encode("utf-8-sig"))
    answered = [exchange("é", "ok"), exchange("b", "ok")]
    assert prepared(tmp_path / "my_prompts.txt") == prepared(tmp_path / "notes.txt", col_name="prompt") == answered
    assert prepared(tmp_path / "notes.txt") == ["«é\n\nb<end>»"]
    monkeypatch.setattr("fms_fsdp.data.read.text.TEXT_PIECE", 2)
    assert prepared(tmp_path / "notes.txt", col_name="text") == ["«é\n\n<end>»", "«b<end>»"]


def test_folders_and_globs(tmp_path):
    write_jsonl(tmp_path / "data/b/2.jsonl", ROWS[1:])
    write_jsonl(tmp_path / "data/a.jsonl", ROWS[:1])
    for name in "README.md", "picture.png", ".hidden.jsonl":
        (tmp_path / "data" / name).write_text("not data")
    (tmp_path / "data/b/loop").symlink_to(tmp_path / "data")
    assert prepared(tmp_path / "data") == EXPECTED
    assert [prompt.text for prompt in read_prompts(f"{tmp_path}/data/*/*2.jsonl")] == [PAIRS[1][0]]


@pytest.mark.parametrize("layout", [{}, {"indent": 1}, {"separators": (",\n", ":")}, {"separators": ("\n,", ":")}])
def test_a_json_array_is_read_under_the_name_of_json_lines(tmp_path, layout):
    rows = [{"prompt": "q", "response": "a"}, {"messages": [user("r"), assistant("b")]}]
    (tmp_path / "a.jsonl").write_text(json.dumps(rows, **layout))
    assert prepared(tmp_path / "a.jsonl") == [exchange("q", "a"), exchange("r", "b")]


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        (["train.jsonl"], ["validation.jsonl", "test.jsonl"]),
        (["data/train-00000-of-00002.jsonl", "latest.jsonl"], ["data/test-00000-of-00001.jsonl"]),
        (["a/Train_sft.jsonl", "b/training/0.jsonl"], ["a/val2.jsonl", "b/dev/0.jsonl"]),
        (["chats.jsonl", "test.jsonl"], []),
    ],
)
def test_a_folder_gives_its_training_split(tmp_path, read, left_out):
    folder = tmp_path / "test_train"
    for name in read + left_out:
        write_jsonl(folder / name, [{"prompt": name}])
    summary = prepare(str(folder), tmp_path / "out", TOKENIZER, **settings())
    assert marked_documents(tmp_path / "out") == [exchange(name, "ok") for name in read]
    assert summary.other_splits == len(left_out)
    assert [prompt.text for prompt in read_prompts(str(folder))] == read
    for name in left_out:
        assert [prompt.text for prompt in read_prompts(str(folder / name))] == [name]


def test_a_saved_data_set_gives_its_training_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list([{"prompt": "t"}])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert prepared(tmp_path / "saved") == EXPECTED


REFUSED = {
    "utf16.jsonl": (JSON_LINES.encode("utf-16"), "save the file as UTF-8"),
    "utf16.csv": (table().encode("utf-16"), "save the file as UTF-8"),
    "latin.csv": (table().replace("Two", "Twö").encode("cp1252"), "save the file as UTF-8"),
    "latin.txt": ("café".encode("cp1252"), "save the file as UTF-8"),
    "headless.csv": (b"Why?,Because\n", "no header"),
    "german.csv": (b"Frage,Antwort\nQ1,A1\nWhat is a string?,Text\nQ3,A3\n", "no header.*Frage,Antwort"),
    "semicolons.csv": (b"Frage;Antwort\nQ1;A1\nSound, text, film;A2\n", "no header.*Frage;Antwort"),
    "column.csv": (b"Frage\nQ1\nText\nQ3\n", "no header.*Frage"),
    "quotes.tsv": (b'prompt\tanswer\nQ1\t"To be\nQ2\tA2\nQ3\t12"\n', "lines 2 to 4, may be one row"),
    "first.tsv": (b'prompt\tanswer\n"To be\tA1\nQ2\tA2\nQ3\t12"\n', "lines 2 to 4, may be one row"),
    "uneven.json": (b'{"prompt": ["Q1", "Q2"], "response": ["A1"]}', "prompt: 2, response: 1"),
    "values.json": (b'[["Q1", "A1"], ["Q2", "A2"]]', "without column names"),
    "messages.jsonl": ((json.dumps(user("q")) + "\n" + json.dumps(assistant("a"))).encode(), "a single message"),
    "messages.csv": (b"role,content\nuser,q\nassistant,a\n", "a single message"),
    "two_chats.json": (json.dumps([user("q") | {"chat_id": n} for n in (1, 2)]).encode(), "a single message"),
    "latin.json": ('[\n"a",\n"café"]'.encode("cp1252"), "line 3, .*save the file as UTF-8"),
    "twice.csv": (b"prompt,prompt\na,b\n", "more than one column named prompt"),
    "quote.csv": (b'prompt\na\n"b\nc\nd\n', "line 3, has a quote that is not closed"),
    "commas.csv": (b"prompt\nwell, why\n", "more cells than the header"),
    "arrays.jsonl": (f"{json.dumps(ROWS)}\n".encode() * 2, "is an array of rows"),
    "cut_array.jsonl": (json.dumps(ROWS, indent=1).encode()[:-5], "not valid JSON"),
    "cut.json": (json.dumps(ROWS).encode()[:-5], "not valid JSON"),
    "comment.json": (b'// mine\n["a"]', "not valid JSON.*near '// mine"),
    "deep.json": (b"[" * 200_000, "nested too deeply"),
    "large.json.gz": (gzip.compress(b" " * 400_000), "has over 300,000 characters"),
    "unclosed_list.csv": (b"messages\n[" + rb"\'" * 100_000, "not valid JSON"),
    "deep.jsonl": (b"[" * 200_000, "nested too deeply"),
    "long.jsonl": (b"x" * 400_000, "line 1, has over 300,000 characters"),
    "surrogate.jsonl": (rb'{"text": "\ud83d"}', "surrogate"),
    "audio.jsonl": (json.dumps([user([{"type": "input_audio"}])]).encode(), "not text"),
    "endless.jsonl": (json.dumps([user("q")] * 1001).encode(), "more than 1,000 messages"),
    "cut.jsonl.gz": (FILES["a.jsonl.gz"][:-20], "truncated"),
    "cut.parquet": (FILES["a.parquet"][:-20], "truncated"),
    "cut.arrow": (FILES["file.arrow"][:-20], "truncated"),
    "empty.jsonl": (b"", "no row with anything to train on"),
    "book.xlsx": (b"PK", "no data in a format that can be read"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_unusable_files_are_named_with_the_cause(tmp_path, monkeypatch, name):
    content, cause = REFUSED[name]
    monkeypatch.setattr("fms_fsdp.data.read.text.LONGEST_LINE", 300_000)
    monkeypatch.setattr("fms_fsdp.data.read.json.LARGEST_JSON", 300_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause) as refusal:
        prepared(tmp_path / name)
    assert name in str(refusal.value) and not list(tmp_path.glob("out/[!.]*"))


def test_rows_of_any_make_are_read_or_skipped(tmp_path):
    rng = random.Random(0)
    words = "messages role content user assistant tool_calls function name prompt output text tokens mask turns "
    words = (words + "instances tools type tool_result thinking system labels category").split()

    def value(depth):
        kind = rng.randrange(5 if depth else 2)
        if kind < 2:
            return rng.choice([[None, True, 1, 2**70, 0.5, "", "[]"], words][kind])
        if kind == 2:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {"role": "user"} | {rng.choice(words): value(depth - 1) for _ in range(rng.randrange(3))}

    rows = [{rng.choice(words): value(4) for _ in range(rng.randint(1, 3))} for _ in range(5000)]
    rows += [{"messages": [user("q"), value(3), value(3)]} for _ in range(2000)]
    records = list(read_records(write_jsonl(tmp_path / "a.jsonl", rows)))
    assert len({record.place for record in records}) == len(rows)
    assert 500 < len({record.place for record in records if record.example}) < len(rows)


def test_a_category_is_the_same_however_its_accent_is_stored(tmp_path):
    rows = [{"prompt": "q", "category": name} for name in ("caf\u00e9", "cafe\u0301 ")]
    assert {prompt.category for prompt in read_prompts(str(write_jsonl(tmp_path / "a.jsonl", rows)))} == {"caf\u00e9"}


def test_prompts_are_whole_chats_with_their_category(tmp_path, caplog):
    chat = [{"role": "system", "content": "s"}, user("q"), assistant("a"), user("later")]
    rows = [{"category": "c", "messages": chat}, {"prompt": {}}, {"text": "t"}, {"tokens": [5, 6]}]
    first, text, ids = read_prompts(str(write_jsonl(tmp_path / "a.jsonl", rows)))
    assert (first.category, first.text, text, ids.tokens(TOKENIZER)) == ("c", "later", Prompt.from_text("t"), [5, 6])
    assert first.tokens(TOKENIZER) == TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert first.tokens(TOKENIZER, raw=True) == TOKENIZER.encode("later")
    assert "a.jsonl, line 2" in caplog.text
    (tmp_path / "list.txt").write_text("a\n\nb\nc\n")
    assert [prompt.text for prompt in read_prompts(str(tmp_path / "list.txt"), limit=2)] == ["a", "b"]
    with pytest.raises(UserError, match=r"Did you mean list\.txt"):
        read_prompts(str(tmp_path / "lsit.txt"))
