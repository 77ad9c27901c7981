"""Data sets of the Hugging Face hub, as Arrow files in the cache of `datasets`."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fms_fsdp.errors import UserError

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*))?(?::([\w.-]*)(?:\[:([1-9]\d*)\])?)?")


def hub_files(source: str) -> list[Path]:
    """The files of `owner/name[:config[:split[:ROWS]]]`. No other split is downloaded, nor rows past ROWS."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{source} is no file or folder. To read it as a hub data set, `pip install 'speculator[datasets]'`."
        ) from None
    name, config, split, rows = HUB_NAME.findall(source)[0]
    try:
        builder = datasets.load_dataset_builder(name, config or None)
        # Offline, the cache knows the splits and not their files.
        splits = list(builder.config.data_files or builder.info.splits)
        split = split or (splits[0] if len(splits) == 1 else "train")
        if split not in splits:
            raise UserError(f"{name} has the splits {', '.join(splits)}. Choose one as {name}:{config}:SPLIT.")
        if rows:
            # These arguments are the cache's key, and the builder's folder names the revision.
            arguments = {"name": name, "config": config, "split": split, "rows": int(rows), "key": builder.cache_dir}
            loaded = datasets.Dataset.from_generator(_first_rows, builder.info.features, gen_kwargs=arguments)
        elif os.path.exists(builder.cache_dir) or len(splits) == 1:
            loaded = datasets.load_dataset(name, config or None, split=split)
        else:
            # Asked for one split, the library would still download and convert them all.
            files = {split: list(builder.config.data_files[split])}
            loaded = datasets.load_dataset(
                name, builder.config.name, data_files=files, split=split, verification_mode="no_checks"
            )
    except UserError:
        raise
    except Exception as error:  # The library passes on the errors of every reader and HTTP client under it.
        raise UserError(
            f"{source} is no file or folder, and the hub did not give it ({error.__cause__ or error}). "
            "Check the name; its full form is owner/name:config:split."
        ) from None
    return [Path(file["filename"]) for file in loaded.cache_files]


def _first_rows(name: str, config: str, split: str, rows: int, key: str) -> Iterator[dict[str, Any]]:
    import datasets

    # The library's `take` reads ahead, into the next file.
    yield from itertools.islice(datasets.load_dataset(name, config or None, split=split, streaming=True), rows)
