"""The user's held-out conversations, as the prompts that a drafter is judged on."""

import json
from pathlib import Path

import numpy as np

from fms_fsdp.data.prompts import Prompt
from fms_fsdp.data.stream.corpus import Corpus
from fms_fsdp.data.stream.index import Part, answer_starts
from fms_fsdp.data.stream.order import keyed
from fms_fsdp.data.stream.packing import Piece
from fms_fsdp.folders import keep_if_changed, replace_text

# The share that is held out of a few chats rises, to give about so many.
WANTED, LARGEST_SHARE = 128, 0.15
MOST = 1024


def share_for(corpus: Corpus) -> float:
    conversations = sum(len(np.unique(corpus.part(dataset).keys)) for dataset in range(len(corpus.weights)))
    return max(round(min(WANTED / conversations, LARGEST_SHARE), 2), corpus.options.validation_share)


def turns_of(corpus: Corpus, known_tokens: int, held_out: bool = True) -> list[Piece]:
    """One turn of each conversation, so that they are independent: its prompt, and its answer under the mask."""
    places: dict[int, tuple[int, Part, int]] = {}
    for dataset in np.flatnonzero(corpus.weights).tolist():
        part = corpus.part(dataset, held_out)
        # Those with the lowest keys are a random sample of the conversations.
        chats = np.flatnonzero(part.chats)
        documents = np.random.default_rng(0).permutation(chats[part.keys[chats].argsort()[: 8 * MOST]]).tolist()
        places |= {int(part.keys[number]): (dataset, part, number) for number in documents}
    turns = []
    for key in sorted(places, key=lambda key: keyed("judged", key))[:MOST]:
        chat = corpus.read(*places[key])
        if len(starts := answer_starts(chat)) and chat["tokens"].max() < known_tokens:
            start = starts[keyed("turn", key) % len(starts)]
            stop = start + np.argmin([*chat["mask"][start:], False])
            turns.append(Piece(chat["tokens"][:stop], np.arange(stop) >= start))
    return turns


def prompts_of(turns: list[Piece]) -> list[Prompt]:
    return [Prompt(tuple(turn.tokens[~turn.mask].tolist())) for turn in turns]


def write_prompts(prompts: list[Prompt], path: Path) -> None:
    """As token ids, which every command takes for --prompts. Those with images have none that a server takes."""
    prompts = [prompt for prompt in prompts if not prompt.has_images]
    keep_if_changed(path, is_prompts)
    replace_text(path, "".join(json.dumps({"input_ids": prompt.content}) + "\n" for prompt in prompts))


def is_prompts(path: Path) -> bool:
    with path.open("rb") as file:
        return all(line.startswith(b'{"input_ids": [') and line.count(b'"') == 2 for line in file)


def count_prompts(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.is_file() and is_prompts(path) else 0
