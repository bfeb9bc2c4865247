"""Passes a key-value cache to a transformers model."""

from dataclasses import fields

from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast

# A model accepts its cache under the name by which it returns it, and ignores unknown keywords.
CACHE_KEYWORD = fields(BaseModelOutputWithPast)[1].name


def make_cache_arguments(cache: Cache | None) -> dict[str, Cache | bool | None]:
    return {CACHE_KEYWORD: cache, "use_cache": cache is not None}
