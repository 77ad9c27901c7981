"""What the user sees: one voice however many ranks, a bar on a terminal, and plain lines in a log."""

import io
import logging
import os
import sys
import time
from contextlib import AbstractContextManager

from tqdm import tqdm

LINE_SECONDS = 20
# transformers' warnings, by logger, of what we check and report ourselves: missing weights, and texts past the context.
NOISE = {
    "transformers.modeling_utils": "LOAD REPORT",
    "transformers.tokenization_utils_base": "Token indices sequence length",
}
log = logging.getLogger(__name__)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    return NOISE[record.name] not in str(record.msg)


def take_terminal(*packages: str) -> None:
    """Show these packages' messages, from the first rank only. Call this before importing the libraries."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # we explain a download that fails
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in NOISE:
        logging.getLogger(name).addFilter(_is_news)
    for package in packages:
        logger = logging.getLogger(package)
        logger.handlers = [_AboveTheBar()]
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


class Progress(AbstractContextManager):
    """How far a long job is, and how long it has left."""

    def __init__(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self.title, self.total, self.unit, self.first = title, total, unit, done
        self.start = self.last_line = time.monotonic()
        self.shown = done
        shown = sys.stderr.isatty() and log.isEnabledFor(logging.INFO) and total > 0
        self.bar = tqdm(desc=title, total=total, initial=done, unit=f" {unit}", dynamic_ncols=True, disable=not shown)

    def show(self, done: int, note: str = "", total: int | None = None) -> None:
        """The `total` may change on the way."""
        if total is not None:
            self.total = self.bar.total = total
        done, moment = min(done, self.total), time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(done - self.bar.n)
        elif done > self.first and (moment - self.last_line >= LINE_SECONDS or done == self.total > self.shown):
            left = tqdm.format_interval((moment - self.start) * (self.total - done) / (done - self.first))
            log.info("%s: %s of %s %s, %s left. %s", self.title, f"{done:,}", f"{self.total:,}", self.unit, left, note)
            self.last_line, self.shown = moment, done

    def __exit__(self, *error: object) -> None:
        self.bar.close()
