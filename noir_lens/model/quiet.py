"""Hiding the few things that the libraries say about choices which the user did not make."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from noir_lens.core.messages import passing_bar

# While it builds a model, transformers changes torch's default dtype, so loads take turns.
_turn = threading.RLock()
_DAY = 86_400  # seconds


@contextmanager
def quietly() -> Iterator[None]:
    """Load without those notes, and with a usable timeout. Other messages are left alone."""
    from huggingface_hub import constants
    from transformers.utils.logging import set_tqdm_hook

    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        # The report on missing and unused weights is replaced by a refusal, where one matters.
        return record.thread != thread or "LOAD REPORT" not in str(record.msg)

    def patient_bar(make: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() == thread:  # only in a terminal or notebook, and after a while
            kwargs = kwargs | {"delay": 3, "leave": False, "disable": None}
            make = make if "Empty" in make.__name__ else passing_bar  # unless bars are turned off
        return users_hook(make, args, kwargs) if users_hook else make(*args, **kwargs)

    with _turn, ExitStack() as stack:
        stack.callback(set_tqdm_hook, users_hook := set_tqdm_hook(patient_bar))
        # Some proxies ask for a timeout of decades, which overflows in the hub's client.
        stack.callback(setattr, constants, "HF_HUB_ETAG_TIMEOUT", constants.HF_HUB_ETAG_TIMEOUT)
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)
        logger = logging.getLogger("transformers.modeling_utils")
        logger.addFilter(is_wanted)
        stack.callback(logger.removeFilter, is_wanted)
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", module="noir_lens")
        stack.callback(warnings.filters.remove, warnings.filters[0])  # type: ignore[attr-defined]
        yield
