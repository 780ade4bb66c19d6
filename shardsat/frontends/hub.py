"""A config from the Hugging Face hub, without loading torch."""

from typing import Any

import huggingface_hub

from shardsat.base.errors import InputError
from shardsat.base.extras import in_brief
from shardsat.base.files import convert, read_json
from shardsat.frontends.quiet import quiet


def fetch_config(name: str) -> dict[str, Any]:
    """`name` may end in `@revision`."""
    repository, _, revision = name.partition("@")
    try:
        with quiet():
            path = huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None)
    except Exception as error:  # The hub's client raises its own errors, and those of the network below it.
        raise InputError(
            f"cannot fetch its config.json ({in_brief(error)}). Check the name, log in for a gated model, "
            "or give the path of a local copy."
        ) from None
    return convert(read_json(path, finite=False), dict[str, Any])
