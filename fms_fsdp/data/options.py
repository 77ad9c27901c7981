"""What the user says about their data."""

from dataclasses import dataclass
from functools import partial

from fms_fsdp.options import changeable, option

FILE_TYPES = ("auto", "arrow", "hf_parquet")
FETCH_IMAGES = "Fetch the images that rows name by a URL. Otherwise those rows are bad."
token = partial(option, None, low=0, may_be_empty=True)


@dataclass(frozen=True)
class DataOptions:
    data_path: str = changeable(
        None,
        "Arrow shards, or text, chat or prompts in any form that `prepare` reads. Unset: the model generates its own.",
        section="Data",
    )
    datasets: tuple[str, ...] = option((), "Folders under --data_path to mix. Unset: all of it is one data set.")
    weights: tuple[float, ...] = option((), "Each data set's share of the targets. Unset: by size.", low=0)
    file_type: str = option("auto", "What --data_path holds.", choices=FILE_TYPES)
    col_name: str | None = option(None, "The column to read, where there is doubt.")
    fetch_images: bool = option(False, FETCH_IMAGES)
    bos_token: int | None = token("Token put before each document of fms-fsdp shards.")
    eos_token: int | None = token("Token put after each document of fms-fsdp shards. Unset: the model's.")
    bol_token: int | None = token("Token put at the start of each row.")
    eol_token: int | None = token("Token put at the end of each row.")
    strip_tokens: tuple[int, ...] = option((), "Tokens removed from both ends of fms-fsdp documents.", low=0)
    validation_share: float = option(
        None,
        "Share of conversations or documents held out. Unset: 0.02; 0.06 of the corpus with --init_from; up to 0.15 "
        "of a few chats.",
        low=0,
        high=0.5,
        of_text=True,
        fms_fsdp=0,
    )
