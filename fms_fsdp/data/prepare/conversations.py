"""Finding the conversations in a log, which repeats a conversation's history in each request.

A request that a later one repeats exactly is joined to that. Where the history was changed, as when a client drops
the reasoning or the passages, each request stays, and trains only its own answer. No text is kept here, only hashes.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from fms_fsdp.data.rows.examples import Chat, is_trained
from fms_fsdp.data.rows.records import Record
from fms_fsdp.data.stream.shards import Origin, Shard

# Outside a log, a shorter answer or a call is not known by its text alone, since many chats have it.
TELLING_CHARACTERS = 64
# An exchange that is continued in more ways is no conversation, but a greeting or an example that many open with.
MOST_BRANCHES = 8
AMBIGUOUS = 0


class Answer(NamedTuple):
    """The hashes by which a turn of the model's is known. `asked`, `here` and `anywhere` are its marks."""

    turn: int
    is_trained: bool
    exact: int  # of the chat up to its end
    asked: int  # of its prompt, less what clients drop from a history
    here: int  # of that and its text; `asked`, if the model has yet to write it
    anywhere: int  # of its text, or `here`


class Request(NamedTuple):
    history: tuple[Answer, ...]
    last: Answer
    is_logged: bool
    is_cut_short: bool

    @classmethod
    def of(cls, chat: Chat) -> "Request":
        answers, opening, last = [], chat.opening, len(chat.messages) - 1
        exact = asked = _hash((chat.tools, chat.kwargs, chat.raw))
        for turn, message in enumerate(chat.messages):
            text, calls = message["content"], [call["function"] for call in message.get("tool_calls", ())]
            is_answer = message["role"] == "assistant" and turn >= opening
            said = repr(((text or "").rpartition("</think>" if is_answer else "\0")[2].strip(), calls))
            said += repr(message["media"]) if "media" in message else ""
            exact = _hash([item for item in message.items() if item[0] != "cut_short"], exact)
            here = _hash((message["role"], said), asked)
            if text is None and turn == last:
                answers.append(Answer(turn, True, asked, asked, asked, asked))
            elif is_answer and text is not None:
                anywhere = _hash(said) if chat.logged or len(text) >= TELLING_CHARACTERS else here
                answers.append(Answer(turn, is_trained(message), exact, asked, here, anywhere))
            asked = here
        return cls(tuple(answers[:-1]), answers[-1], chat.logged, "cut_short" in chat.messages[-1])


@dataclass(frozen=True, slots=True)
class Part:
    """What a row adds to its conversation."""

    origin: Origin | None = None  # None if it adds nothing
    is_known: bool = False  # from earlier shards
    repeated: tuple[int, ...] = ()  # the turns that another row trains
    cut_short: tuple[int, ...] = ()  # those whose own request says so


@dataclass(frozen=True)
class Conversations:
    parts: dict[Path, list[Part | None]]  # for each record of a file, if it is a chat

    @classmethod
    def find(cls, records: Iterable[Record], earlier: Sequence[Path] = ()) -> "Conversations":
        """What the `earlier` shards hold is not trained again, and their conversations go on."""
        rows: dict[Path, list[Request | None]] = defaultdict(list)
        with _without_warnings():
            for record in records:
                rows[record.path].append(Request.of(record.example) if isinstance(record.example, Chat) else None)
        requests = [request for own in rows.values() for request in own if request]
        parts = _parts(requests, _known(requests, earlier))
        return cls({path: [next(parts) if request else None for request in own] for path, own in rows.items()})

    def joined(self, records: Iterable[Record]) -> Iterator[Record]:
        """The same records again. What has been added to a file since is left for another time."""
        parts = {path: iter(own) for path, own in self.parts.items()}
        for record in records:
            part = next(parts.get(record.path, iter(())), False)
            if isinstance(part, Part) and isinstance(chat := record.example, Chat):
                record.origin, record.repeated = part.origin, len(part.repeated)
                record.left_out = None if part.origin else "known" if part.is_known else "joined"
                record.example = _amended(chat, part) if part.origin else None
            elif part is False or isinstance(record.example, Chat):
                continue
            yield record

    def __len__(self) -> int:
        return len({part.origin.conversation for own in self.parts.values() for part in own if part and part.origin})


def conversations_of(chats: Iterable[Chat]) -> list[int]:
    """A number for each, which those of one conversation share."""
    requests = list(map(Request.of, chats))
    return _roots(requests, _owners(requests, {}))


def _parts(requests: list[Request], known: dict[int, int]) -> Iterator[Part]:
    owners = _owners(requests, known)
    new = [request for request in requests if request.last.here not in known]
    held = {mark for row in new for answer in row.history if answer.is_trained for mark in (answer.exact, answer.asked)}
    endings, roots = {request.last.exact: request for request in new}, iter(_roots(new, owners))
    trainers: dict[int, int] = {}  # the row that trains each answer. A data set's copies of a row are all trained

    def claims(number: int, request: Request, mark: int) -> bool:
        row = number if request.is_logged else request.last.exact
        return trainers.setdefault(mark, row) == row

    for number, request in enumerate(requests):
        if request.last.here in known:
            yield Part(is_known=True)
            continue
        root = next(roots)
        if request.last.exact in held or not claims(number, request, request.last.here):
            yield Part()
            continue
        own, repeated = [request.last], list[int]()
        for answer in filter(lambda answer: answer.is_trained, request.history):
            if answer.exact in endings:
                is_ours = claims(number, request, answer.here)
            else:
                is_elsewhere = any(owners.get(mark) not in (None, request.last.asked) for mark in answer[-2:])
                mark = answer.anywhere if request.is_logged else answer.here
                is_ours = not is_elsewhere and claims(number, request, mark)
            if is_ours:
                own.append(answer)
            else:
                repeated.append(answer.turn)
        cut = (each.turn for each in own[1:] if each.exact in endings and endings[each.exact].is_cut_short)
        marks = dict.fromkeys(mark for answer in own for mark in answer[-3:])
        yield Part(Origin(root % 2**32, tuple(marks)), False, tuple(repeated), tuple(cut))


def _owners(requests: list[Request], known: dict[int, int]) -> dict[int, int]:
    """By the marks of an answer, the prompt of the request that it ends, or its conversation in earlier shards."""
    return _unambiguous((mark, row.last.asked) for row in requests for mark in row.last[-2:]) | known


def _roots(requests: list[Request], owners: dict[int, int]) -> list[int]:
    """A request belongs with the one that gave the latest answer in its history."""
    branches = defaultdict(set)
    for request in requests:
        for answer, following in zip(request.history, (*request.history[1:], request.last)):
            for mark in filter(owners.get, answer[-3:]):
                branches[mark].add(following.anywhere)
    parents: dict[int, int] = {}

    def root(node: int) -> int:
        while node in parents:
            parents[node] = parents.get(parents[node], parents[node])
            node = parents[node]
        return node

    for request in requests:
        node = request.last.asked
        marks = (mark for each in request.history[::-1] for mark in (each.here, each.anywhere, each.asked))
        found = (owners[mark] for mark in marks if 0 < len(branches.get(mark, ())) <= MOST_BRANCHES)
        if node not in parents and (parent := next((each for each in found if root(each) != node), None)):
            parents[node] = parent
    return [root(request.last.asked) for request in requests]


def _known(requests: list[Request], shards: Sequence[Path]) -> dict[int, int]:
    """The conversation of each of these requests' marks that the shards have."""
    rows = requests if shards else ()
    wanted = {mark for request in rows for answer in (*request.history, request.last) for mark in answer[-3:]}
    origins = (shard.origin(number) for shard in map(Shard, shards) for number in range(len(shard)))
    return _unambiguous((mark, x.conversation) for x in origins if x for mark in wanted.intersection(x.marks))


def _unambiguous(pairs: Iterable[tuple[int, int]]) -> dict[int, int]:
    found: dict[int, int] = {}
    for mark, owner in pairs:
        found[mark] = owner if found.get(mark, owner) == owner else AMBIGUOUS
    return found


def _amended(chat: Chat, part: Part) -> Chat:
    changes = {turn: {"weight": 0} for turn in part.repeated} | {turn: {"cut_short": True} for turn in part.cut_short}
    return replace(chat, messages=[message | changes.get(turn, {}) for turn, message in enumerate(chat.messages)])


def _hash(value: object, before: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode(), before)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The files are read again, and their readers warn then."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
