"""From whatever people pass as a feed to a plain mapping of names to data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opstep.runtime.errors import FeedError, listed
from opstep.runtime.feeds.files import is_file_name, read_feed
from opstep.runtime.files.tensor_files import DAMAGE
from opstep.runtime.ir.program import Variable

_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def named_feed(feed: Any, variables: Sequence[Variable]) -> tuple[dict[str, Any], list[str]]:
    """The feed by name, and notes on what was assumed. Data without names goes to `variables` in order."""
    if isinstance(feed, str | os.PathLike) and is_file_name(feed, variables[0] if len(variables) == 1 else None):
        feed, notes = read_feed(Path(feed), variables)
        if isinstance(feed, dict):
            return feed, notes
    batch = feed if isinstance(feed, list) and feed else [feed]
    if all(hasattr(item, "ids") and hasattr(item, "type_ids") for item in batch):  # The tokenizers package.
        return {name: [getattr(item, field) for item in batch] for name, field in _ENCODING_FIELDS.items()}, []
    if isinstance(feed, Mapping):
        try:
            named = {str(name): data for name, data in feed.items()}
        except DAMAGE as error:  # An open .npz file reads its arrays only now.
            raise FeedError(f"The feed cannot be read: {error}.") from error
        return _batched(named, variables) if hasattr(feed, "encodings") else (named, [])
    items = list(feed) if isinstance(feed, list | tuple) else [feed]
    if len(variables) == 1 and not _is_one_whole(items, variables[0]):
        items = [feed]
    names = [variable.name for variable in variables] + [f"#{index}" for index in range(len(variables), len(items))]
    return dict(zip(names, items, strict=False)), []


def _is_one_whole(items: list[Any], variable: Variable) -> bool:
    """Whether a list for a one-input model holds whole inputs, rather than being the input."""
    if variable.kind != "tensor" or not items:
        return False
    rank = None if variable.shape is None else len(variable.shape)
    return all(isinstance(item, os.PathLike) or getattr(item, "ndim", -1) == rank for item in items)


def _batched(named: dict[str, Any], variables: Sequence[Variable]) -> tuple[dict[str, Any], list[str]]:
    """A Hugging Face tokenizer gives flat lists for a single text."""
    flat = [
        variable.name
        for variable in variables
        if len(variable.shape or ()) == 2
        and isinstance(data := named.get(variable.name), list)
        and all(isinstance(item, int) for item in data)
    ]
    notes = [f"The tokenizer's {listed(flat)} had no batch axis, so one was added."] if flat else []
    return {name: [data] if name in flat else data for name, data in named.items()}, notes
