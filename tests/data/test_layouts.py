"""The same rows, written by the usual libraries in each layout that they offer, give the same tokens."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from data_fixtures import END, TOKENIZER, assistant, settings, stored, user

from fms_fsdp.data.prepare.preparation import prepare

datasets = pytest.importorskip("datasets")
pd = pytest.importorskip("pandas")

# What readers trip over: separators, quotes, and text that looks like a header, a number, a list or a missing value.
BITS = [*"\",;|\t\n'\\[]{} ", "a", "é", "你", "🙂", "\u2028", "Text", "prompt", "007", "1.50", "NaN", "None", "' '"]


def text(rng):
    bits = rng.choices(BITS, k=rng.randint(0, 5))
    bits.insert(rng.randint(0, len(bits)), rng.choice(BITS[13:17]))
    return "".join(bits)


def chat(rng):
    return [speaker(text(rng)) for _ in range(rng.randint(1, 2)) for speaker in (user, assistant)]


def templated(messages):
    return TOKENIZER.apply_chat_template(messages)["input_ids"]


# Each gives a row, and its tokens by the tokenizer alone.
def plain_text(rng):
    return (row := {"id": rng.randrange(99), "text": text(rng)}), [*TOKENIZER.encode(row["text"]), END]


def only_text(rng):
    return (row := {"text": text(rng)}), [*TOKENIZER.encode(row["text"]), END]


def instruction(rng):
    row = {"instruction": text(rng), "input": rng.choice([None, text(rng)]), "output": text(rng)}
    return row, templated(
        [user("\n\n".join(filter(None, [row["instruction"], row["input"]]))), assistant(row["output"])]
    )


def messages(rng):
    return (row := {"messages": chat(rng), "tokens": rng.randrange(99)}), templated(row["messages"])


def halves(rng):
    *prompt, completion = chat(rng)
    return {"prompt": prompt, "completion": [completion]}, templated([*prompt, completion])


def token_ids(rng):
    return (row := {"input_ids": rng.choices(range(3, 200), k=rng.randint(1, 40))}), [*row["input_ids"], END]


def with_json(shape, **options):
    return lambda rows, path: path.write_text(json.dumps(shape(rows), **options), "utf-8")


def with_csv(**options):
    def write(rows, path):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], **options)
            writer.writeheader()
            writer.writerows(rows)

    return write


def with_pandas(method, label=int, **options):
    return lambda rows, path: getattr(pd.DataFrame(rows).rename(index=label), method)(path, **options)


def with_datasets(method, mixed=False, **options):
    def write(rows, path):
        made = datasets.Dataset.from_list(rows)
        if mixed and "messages" in rows[0]:  # as it stores messages whose fields differ
            features = datasets.Features(made.features | {"messages": datasets.List(datasets.Json())})
            made = datasets.Dataset.from_list(rows, features)
        getattr(made, method)(path, **options)

    return write


def with_pyarrow(write, **options):
    return lambda rows, path: write(pa.Table.from_pylist(rows), path, **options)


def write_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 2)


def write_flat_csv(rows, path):
    flat = [{name: json.dumps(c) if isinstance(c, list) else c for name, c in row.items()} for row in rows]
    pyarrow.csv.write_csv(pa.Table.from_pylist(flat), path)


ORIENTS = "records", "columns", "index", "split", "table"
WRITERS = {
    "json.json": with_json(list),
    "json_indented.json": with_json(list, indent=2, ensure_ascii=False),
    "json_wrapped.json": with_json(lambda rows: {"version": 1, "data": rows}),
    "json_pyarrow_columns.json": with_json(lambda rows: pa.Table.from_pylist(rows).to_pydict()),
    **{
        f"json_pandas_{orient}.json": with_json(lambda rows, orient=orient: pd.DataFrame(rows).to_dict(orient))
        for orient in ("records", "dict", "list", "index", "split", "tight")
    },
    "csv.csv": with_csv(),
    "csv_quoted.csv": with_csv(quoting=csv.QUOTE_ALL),
    "csv_unix.csv": with_csv(dialect="unix"),
    "csv.tsv": with_csv(dialect="excel-tab"),
    **{f"pandas_{orient}.json": with_pandas("to_json", orient=orient) for orient in ORIENTS},
    **{f"pandas_named_{o}.json": with_pandas("to_json", "row {}".format, orient=o, indent=1) for o in ORIENTS},
    "pandas_lines.json": with_pandas("to_json", orient="records", lines=True),
    **{f"pandas.jsonl{z}": with_pandas("to_json", orient="records", lines=True) for z in ("", ".gz", ".bz2", ".xz")},
    "pandas.csv": with_pandas("to_csv"),
    "pandas_excel.csv": with_pandas("to_csv", sep=";", encoding="utf-8-sig"),
    "pandas_bars.csv.gz": with_pandas("to_csv", sep="|"),
    "pandas.tsv": with_pandas("to_csv", index=False, sep="\t"),
    "pandas.parquet": with_pandas("to_parquet", "row {}".format),
    "pandas.feather": with_pandas("to_feather"),
    "pyarrow.parquet": with_pyarrow(pq.write_table, row_group_size=2),
    "pyarrow_folder": with_pyarrow(pq.write_to_dataset),
    "pyarrow_file.arrow": with_pyarrow(pyarrow.feather.write_feather),
    "pyarrow_stream.arrow": with_pyarrow(write_stream),
    "pyarrow.csv": write_flat_csv,
    "datasets.jsonl": with_datasets("to_json"),
    **{f"datasets_{orient}.json": with_datasets("to_json", orient=orient, lines=False) for orient in ORIENTS},
    "datasets.csv": with_datasets("to_csv"),
    "datasets.parquet": with_datasets("to_parquet"),
    "datasets_folder": with_datasets("save_to_disk"),
    "datasets_mixed_folder": with_datasets("save_to_disk", mixed=True),
    "datasets_mixed.parquet": with_datasets("to_parquet", mixed=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_tokens_of_its_rows(tmp_path, name):
    rng = random.Random(name)
    for kind in plain_text, only_text, instruction, messages, halves, token_ids:
        rows, expected = zip(*(kind(rng) for _ in range(rng.choice([1, 2, 12]))))
        folder = tmp_path / kind.__name__
        folder.mkdir()
        WRITERS[name](list(rows), folder / name)
        prepare(str(folder / name), folder / "out", TOKENIZER, **settings())
        for document, tokens in zip(stored(folder / "out"), expected, strict=True):
            # The line end after the last turn is never trained on, and need not be kept.
            assert document["tokens"] in (tokens, tokens[:-1] if "mask" in document else tokens), kind.__name__


def test_parquet_does_not_give_a_tool_call_the_arguments_of_another(tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [user("q"), assistant("", tool_calls=[call])]} for call in calls]
    for name in "json.json", "pyarrow.parquet":
        WRITERS[name](rows, tmp_path / name)
        prepare(str(tmp_path / name), tmp_path / f"{name}.out", TOKENIZER, **settings())
    assert stored(tmp_path / "json.json.out") == stored(tmp_path / "pyarrow.parquet.out")
