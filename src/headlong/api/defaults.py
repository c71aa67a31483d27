"""Default sampling parameters, from the generation_config.json of the model or of the request's adapter."""

import copy
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

from headlong.api.adapters import AdapterStore
from headlong.api.text_configs import TextConfig
from headlong.loader.generation import apply_defaults, read_sampling_defaults
from headlong.types.messages import ModelInfo
from headlong.types.requests import AdapterSource, Request, SamplingParams, UnsetParams


class SamplingDefaults:
    def __init__(self, model: ModelInfo, adapters: AdapterStore) -> None:
        self._encoder_decoder = model.encoder is not None
        self._adapters = adapters
        self._read: weakref.WeakKeyDictionary[TextConfig, dict[str, Any]] = weakref.WeakKeyDictionary()

    def fields(self, lora: AdapterSource | None) -> dict[str, Any]:
        """A copy of the fields that generation_config.json sets."""
        config = self._adapters.text_config("lora", lora)
        if config not in self._read:
            self._read[config] = read_sampling_defaults(config.generation_folder, encoder_decoder=self._encoder_decoder)
        return copy.deepcopy(self._read[config])

    def params(self, lora: AdapterSource | None, given: Mapping[str, Any]) -> SamplingParams:
        return SamplingParams(**apply_defaults(self.fields(lora), given))

    def fill(self, request: Request) -> Request:
        if not isinstance(request.params, UnsetParams):
            return request
        return dataclasses.replace(request, params=self.params(request.lora, changed_fields(request.params)))


def changed_fields(params: SamplingParams) -> dict[str, Any]:
    # The types are compared first, as a tensor cannot be compared with ==.
    return {
        field.name: value
        for field in dataclasses.fields(params)
        if type(value := getattr(params, field.name)) is not type(field.default) or value != field.default
    }
