"""Hugging Face data sets, with the names of their classes in place of numbers."""

from typing import Any

import pandas as pd

from noir_lens.core.messages import NoirLensError, first_line, listing, notify
from noir_lens.readers.files import check_size

PREFIX = "hf:"


def read_data_set(data: Any) -> pd.DataFrame:
    if isinstance(data, dict):
        if len(data) > 1 and "train" not in data:
            raise NoirLensError(
                f"The data set has the splits {listing(data)}; "
                "give one, as data[SPLIT] or hf:NAME:CONFIG:SPLIT."
            )
        if len(data) > 1:
            notify(f"Reading the split 'train' of {listing(data)}.")
        data = data["train" if "train" in data else next(iter(data))]
    names = {column: getattr(feature, "names", None) for column, feature in data.features.items()}
    # Arrow, so that pictures and sound in other columns are never decoded.
    return with_class_names(data.with_format("arrow")[:], names)


def download_data_set(source: str) -> Any:
    """The data at `hf:NAME`, `hf:NAME:CONFIG` or `hf:NAME:CONFIG:SPLIT`."""
    from datasets import load_dataset_builder

    name, config, split, *_ = [*source.removeprefix(PREFIX).split(":", 2), "", ""]
    try:
        builder = load_dataset_builder(name, config or None)
        check_size(source, builder.info.download_size or 0)
        builder.download_and_prepare()
        return builder.as_dataset(split or None)
    except NoirLensError:
        raise
    except Exception as error:  # The hub, the network and Arrow share no narrower base.
        raise NoirLensError(
            f"Cannot load {source} ({first_line(error)}); check the name (hf:NAME, or "
            "hf:NAME:CONFIG:SPLIT) and the connection, and run `hf auth login` if it is gated."
        ) from error


def with_class_names(arrow: Any, names: dict[str, list[str] | None]) -> pd.DataFrame:
    """An Arrow table with each numbered class named. The -1 of an unlabelled row becomes empty."""
    table = arrow.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    named = {column: words for column, words in names.items() if words and column in table}
    return table.assign(**{c: table[c].map(dict(enumerate(words))) for c, words in named.items()})
