"""Each way in which logs and data sets hold an image gives the same document, and a bad image gives its cause."""

import base64
import functools
import io
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bot_logs import call
from data_fixtures import TOKENIZER, assistant, settings, stored, user, write_jsonl
from PIL import Image
from tiny_vision import part, picture, save_seeing, text

from fms_fsdp.data.prepare.preparation import prepare
from fms_fsdp.data.read import images
from speculator.commands.opening import open_tokenizer
from speculator.settings.model import ModelSettings

CAT = picture(0)
CODED, QUESTION, ANSWER = base64.b64encode(CAT).decode(), "What?", assistant("A cat.")
GOOD = [{"messages": [user(f"Question {number}"), ANSWER]} for number in range(3)]


def chat(image):
    return {"messages": [user([image, text(QUESTION)]), ANSWER]}


def sharegpt(question, **columns):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A cat."}], **columns}


ROWS = {
    "a logged request": call([user([part(CAT), text(QUESTION)])], "A cat."),
    "OpenAI's Responses": chat({"type": "input_image", "image_url": part(CAT)["image_url"]["url"]}),
    "Anthropic": chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": CODED}}),
    "Ollama": {"messages": [user(QUESTION) | {"images": [CODED]}, ANSWER]},
    "a path in a part": chat({"type": "image_url", "image_url": {"url": "pictures/my cat.png"}}),
    "transformers": chat({"type": "image", "path": "pictures\\my cat.png"}),
    "TRL": chat({"type": "image", "text": None}) | {"images": ["./pictures/my cat.png"]},
    "LLaMA-Factory": sharegpt("<image>What?", images=["pictures/my cat.png"]),
    "LLaVA": sharegpt("<image>\nWhat?", image="pictures/my cat.png"),
    "no mark": sharegpt("What?", Images='["pictures/my cat.png"]'),
    "a question": {"image": "pictures/my cat.png", "question": "What?", "answer": "A cat."},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return open_tokenizer(ModelSettings(model_path=save_seeing("llava", tmp_path_factory.mktemp("llava"))))


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data/pictures").mkdir(parents=True)
    (tmp_path / "data/pictures/my cat.png").write_bytes(CAT)
    (tmp_path / "private.png").write_bytes(CAT)
    return tmp_path / "data"


@pytest.fixture
def read(tokenizer, tmp_path):
    def run(source, own=tokenizer, **changes):
        output = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        return prepare(str(source), output, own, **settings(**changes)), stored(output), output

    return run


@pytest.fixture
def expected(read, data):
    return read(write_jsonl(data / "plain.jsonl", [chat(part(CAT))]))[1]


@pytest.mark.parametrize("form", ROWS)
def test_every_form_gives_the_same_document_and_a_copy_of_the_image(read, data, expected, form):
    summary, documents, output = read(write_jsonl(data / "rows.jsonl", [ROWS[form]]))
    assert documents == expected and summary.with_images == 1 and not summary.unread
    assert [path.read_bytes() for path in (output / "images").iterdir()] == [CAT]


@pytest.mark.parametrize("cell", [{"bytes": CAT, "path": "elsewhere.png"}, CAT, [{"bytes": CAT, "path": None}]])
def test_bytes_in_parquet(read, data, expected, cell):
    pq.write_table(pa.Table.from_pylist([{"image": cell, "question": "What?", "answer": "A cat."}]), data / "x.parquet")
    assert read(data / "x.parquet")[1] == expected


def test_a_table_names_its_images(read, data, expected):
    (data / "x.csv").write_text("Image;Question;Answer\r\npictures/my cat.png;What?;A cat.\r\n")
    assert read(data / "x.csv")[1] == expected


def test_requests_that_differ_only_in_their_image_are_two_conversations(read, data):
    first = [[user([part(picture(seed)), text(QUESTION)])] for seed in (0, 1)]
    rows = [call(chat + more, "A cat.") for chat in first for more in ([], [ANSWER, user("Sure?")])]
    summary, documents, _ = read(write_jsonl(data / "log.jsonl", rows))
    assert (summary.conversations, summary.joined) == (2, 2) and documents[0] != documents[1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (sharegpt("What?", image="pictures/dog.png"), "missing"),
        (sharegpt("What?", image="pictures"), "missing"),
        (sharegpt("What?", image="../private.png"), "outside its file's folder"),
        (sharegpt("What?", image="link.png"), "outside its file's folder"),
        (sharegpt("What?", image="file:///private.png"), "outside its file's folder"),
        (chat(part(CAT[:80])), "damaged"),
        (chat(part(b"%!PS-Adobe-3.0 EPSF-3.0")), "none of PNG"),
        (chat({"type": "image_url", "image_url": "data:image/png;base64,abcde"}), "base64"),
        (chat(part(picture(0, (400, 400), "JPEG"))), "million pixels"),
        (chat(part(CAT + bytes(10**5))), "MiB"),
        (chat({"type": "image"}), "no data"),
        (sharegpt("<image><image>", image="pictures/my cat.png"), "another number of images"),
        ({"messages": [user([part(CAT), text("An <image> tag")]), ANSWER]}, "mark for one in its text"),
        ({"messages": [user("Draw"), assistant([part(CAT)])]}, "in an answer"),
        (chat({"type": "input_audio", "input_audio": {}}), "audio"),
        (sharegpt("<video>What?", videos=["a.mp4"]), "not text or an image"),
        ({"image": "a.png"}, "no column with a known name"),
    ],
)
def test_a_bad_image_is_a_bad_row_with_its_cause(read, data, monkeypatch, row, cause):
    monkeypatch.setattr(images, "MOST_PIXELS", 10**5)
    monkeypatch.setattr(images, "MOST_BYTES", 10**5)
    (data / "link.png").symlink_to(data.parent / "private.png")
    summary, documents, _ = read(write_jsonl(data / "rows.jsonl", [row, *GOOD]))
    assert len(documents) == 3 and [cause in reason for reason in summary.skips.counts] == [True]


def test_a_model_of_text_skips_them(read, data):
    summary = read(write_jsonl(data / "rows.jsonl", [chat(part(CAT)), *GOOD]), TOKENIZER)[0]
    assert summary.skips.counts == {"has an image, and the model reads none": 1}


def test_a_url_is_fetched_only_if_that_is_asked_for(read, data, expected):
    asked = []
    handler = type("Noting", (SimpleHTTPRequestHandler,), {"log_message": lambda self, *_: asked.append(self.path)})
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=data)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = (f"http://127.0.0.1:{server.server_port}/pictures/{name}.png?key=sesame" for name in ("my%20cat", "dog"))
        source = write_jsonl(data / "rows.jsonl", [*(chat({"type": "image", "url": url}) for url in urls), *GOOD])
        skips = str(read(source)[0].skips)
        assert "2 × the row has an image at a URL" in skips and "sesame" not in skips and not asked
        summary, documents, _ = read(source, fetch_images=True)
        server.shutdown()
    assert documents[:1] == expected and "could not be fetched" in str(summary.skips)


def test_pixels_are_upright_and_over_white():
    exif, clear = Image.Exif(), Image.new("RGBA", (4, 2))
    exif[274] = 6
    clear.save(file := io.BytesIO(), "PNG", exif=exif)
    pixels = images.Image(file.getvalue()).pixels()
    assert (pixels.size, pixels.getpixel((0, 0))) == ((2, 4), (255, 255, 255))
