"""Hugging Face data sets, with the names of their classes in place of numbers."""

import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, first_line, listing, notify
from noir_lens.readers.files import check_size

PREFIX = "hf:"


def is_data_set(source: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(source, datasets.Dataset | datasets.DatasetDict)


def is_saved_data_set(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def read_data_set(data: Any) -> pd.DataFrame:
    if isinstance(data, dict):
        data = data[_choose_split(data)]
    # Arrow, so that pictures and sound in other columns are never decoded.
    table = data.with_format("arrow")[:].to_pandas()
    names = {column: getattr(feature, "names", None) for column, feature in data.features.items()}
    return with_class_names(table, names)


def read_saved_data_set(folder: Path) -> pd.DataFrame:
    from datasets import load_from_disk

    return read_data_set(load_from_disk(str(folder)))


def download_data_set(source: str) -> pd.DataFrame:
    """The table at `hf:NAME`, `hf:NAME:CONFIG` or `hf:NAME:CONFIG:SPLIT`."""
    from datasets import load_dataset_builder

    name, config, split, *_ = [*source.removeprefix(PREFIX).split(":", 2), "", ""]
    try:
        builder = load_dataset_builder(name, config or None)
        check_size(source, builder.info.download_size or 0)
        builder.download_and_prepare()
        data = builder.as_dataset(split or None)
    except NoirLensError:
        raise
    except Exception as error:  # The hub, the network and Arrow share no narrower base.
        raise NoirLensError(
            f"Cannot load {source} ({first_line(error)}); check the name (hf:NAME, or "
            "hf:NAME:CONFIG:SPLIT) and the connection, and run `hf auth login` if it is gated."
        ) from error
    return read_data_set(data)


def with_class_names(table: pd.DataFrame, names: dict[str, list[str] | None]) -> pd.DataFrame:
    """Each numbered class replaced by its name. The -1 of an unlabelled row becomes empty."""
    for column, words in names.items():
        if words and column in table:
            table[column] = table[column].map(dict(enumerate(words)))
    return table


def _choose_split(splits: Collection[str]) -> str:
    if len(splits) == 1:
        return next(iter(splits))
    if "train" not in splits:
        raise NoirLensError(
            f"The data set has the splits {listing(splits)}; "
            "give one, as data[SPLIT] or hf:NAME:CONFIG:SPLIT."
        )
    notify(f"Reading the split 'train' of {listing(splits)}.")
    return "train"
