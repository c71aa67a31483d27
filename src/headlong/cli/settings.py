"""Settles what a command runs with. A flag outranks a variable, and a variable the --config file."""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from headlong.cli import llama_cpp
from headlong.cli.options import Flag, spell
from headlong.cli.sources import ConfigFile, find_unread_variables, read_config_file, read_variables
from headlong.server.options import ListedModel, ServerOptions
from headlong.types.conventions import Json, merge, translate
from headlong.types.errors import OptionError
from headlong.types.options import EngineOptions

MODEL = Flag("model", str, "The same as MODEL.", "-m")
CONFIG = Flag(
    "config", str, "A YAML file that maps options to values. Each is also a variable, such as HEADLONG_DTYPE."
)
NAMES = Flag("served_model_name", list[str], "The model's names in the API; by default MODEL. Replies have the first.")

_SERVER = {*(field.name for field in dataclasses.fields(ServerOptions)), *ServerOptions.conventions}
# What can only be right for one model.
_OF_ONE_MODEL = ("revision", "tokenizer", "chat_template", "hf_overrides", "draft_model", "lora_modules")


class Settings(NamedTuple):
    models: list[ListedModel]  # none if the command line lacks them
    server: Json
    idle: list[str]  # the flags and variables that have no effect


class _Layer(NamedTuple):
    """What one source gives, in our own options."""

    model: str | None
    names: list[str] | None
    engine: Json
    server: Json
    idle: list[str]


def settle(args: argparse.Namespace, flags: Mapping[str, Flag], environment: Mapping[str, str]) -> Settings:
    variables, typed = read_variables(flags, environment), dict(args.options)
    path = typed.pop("config", variables.pop("config", None))
    file = read_config_file(flags, path) if path else ConfigFile({}, [])
    models = [args.model] if isinstance(args.model, str) else list(args.model or ())
    if not (models or file.models or any(_translate(each).model for each in (file.options, variables, typed))):
        # In `--api-key KEY MODEL`, the flag has taken both words.
        name = next((name for name in (NAMES.name, "api_key") if name in args.last_words), None)
        models = [typed[name].pop(args.last_words[name])] if name else []

    layers = [_translate(each) for each in (file.options, variables, typed)]
    if layers[-1].model and models:
        raise OptionError("the model is named twice; give either MODEL or a flag such as --model")
    shared = _overlay(layers)
    if models or layers[-1].model or layers[-2].model or not file.models:
        entries = [_translate({"model": model}) for model in models or filter(None, [shared.model])]
    elif shared.model:
        raise OptionError(f"{path} has both model and models; list that one with the others")
    else:
        entries = [_translate(each) for each in file.models]
    idle = [args.spellings.get(name, spell(name)) for layer in (shared, *entries) for name in layer.idle]
    if args.command == "serve":
        idle += find_unread_variables(flags, environment)
    return Settings(_list_models(entries, shared), shared.server, list(dict.fromkeys(idle)))


def _list_models(entries: Sequence[_Layer], shared: _Layer) -> list[ListedModel]:
    names: list[list[str] | None] = [shared.names] * len(entries)
    if len(entries) > 1:
        advice = "give it to one of the models in a --config file"
        if alone := [name for name in _OF_ONE_MODEL if shared.engine.get(name)]:
            raise OptionError(f"{spell(alone[0])} cannot apply to several models; {advice}")
        if shared.names and len(shared.names) != len(entries):
            raise OptionError(f"--served-model-name needs one name for each of the {len(entries)} models, or {advice}")
        names = [[name] for name in shared.names] if shared.names else names
    listed = []
    for entry, own in zip(entries, names, strict=True):
        if entry.model is None:
            raise OptionError("each entry of models needs its model")
        if entry.server:
            raise OptionError(f"{next(iter(entry.server))} is an option of the server, and not of one of its models")
        EngineOptions.parse(engine := merge(shared.engine, entry.engine))
        listed.append(ListedModel(entry.model, engine, entry.names or own or ()))
    return listed


def _translate(given: Mapping[str, Any]) -> _Layer:
    rest, idle = translate(llama_cpp.combine(given), llama_cpp.CONVENTIONS)
    model, names = rest.pop(MODEL.name, None), rest.pop(NAMES.name, None)
    server = ServerOptions.translate({name: value for name, value in rest.items() if name in _SERVER})
    engine = EngineOptions.translate({name: value for name, value in rest.items() if name not in _SERVER})
    return _Layer(model, names, engine.keywords, server.keywords, idle + server.idle + engine.idle)


def _overlay(layers: Sequence[_Layer]) -> _Layer:
    """Later ones outrank earlier ones."""
    result = _Layer(None, None, {}, {}, [])
    for model, names, engine, server, idle in layers:
        engine, server = merge(result.engine, engine), result.server | server
        result = _Layer(model or result.model, names or result.names, engine, server, result.idle + idle)
    return result
