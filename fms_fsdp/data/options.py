"""What the user says about their data. Imports nothing heavy, so that `--help` is quick."""

from dataclasses import dataclass

FILE_TYPES = ("auto", "arrow", "hf_parquet")


@dataclass(frozen=True)
class DataOptions:
    """Without `datasets`, everything under `data_path` is one data set; without `weights`, each counts by its size."""

    data_path: str
    datasets: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    file_type: str = "auto"
    col_name: str | None = None
    bos_token: int | None = None
    eos_token: int | None = None
    bol_token: int | None = None
    eol_token: int | None = None
    strip_tokens: tuple[int, ...] = ()
    validation_share: float = 0.0
