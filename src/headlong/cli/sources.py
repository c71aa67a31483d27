"""Options from outside the command line: HEADLONG_* variables, and a YAML file. Both are read as their flags are."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from headlong.cli.options import Flag, suggest
from headlong.types.conventions import Json
from headlong.types.errors import OptionError


class ConfigFile(NamedTuple):
    options: Json
    models: list[Json]  # each with options of its own


def read_variables(flags: Mapping[str, Flag], environment: Mapping[str, str]) -> Json:
    options = {}
    for name, flag in flags.items():
        text = environment.get(variable := f"HEADLONG_{name.upper()}", "")
        # Compose and Helm pass on a variable that is not set as an empty one. For a service named headlong, Kubernetes
        # sets HEADLONG_PORT to its address. The server reads keys itself, with those of other programs.
        if text.strip() and not text.startswith("tcp://") and name != "api_key":
            is_one_word = flag.nargs in (None, 0) or text.lstrip().startswith(("{", '["'))
            options[name] = _read(flag, [text] if is_one_word else text.split(), variable)
    return options


def find_unread_variables(flags: Mapping[str, Flag], environment: Mapping[str, str]) -> list[str]:
    """vLLM's and llama.cpp's, except for their keys, and misspellings of ours. Kubernetes sets other HEADLONG_*."""
    unread = []
    for variable in sorted(name for name, text in environment.items() if text):
        name = variable.removeprefix("HEADLONG_").lower()
        is_misspelled = variable.startswith("HEADLONG_") and name not in flags and suggest(name, flags)
        if is_misspelled or (variable.startswith(("VLLM_", "LLAMA_ARG_")) and "_API_KEY" not in variable):
            unread.append(variable)
    return unread


def read_config_file(flags: Mapping[str, Flag], path: str) -> ConfigFile:
    import yaml  # which most command lines need not wait for

    content = Path(path).expanduser().read_bytes()
    try:
        # YAML would make a number of a key or a commit such as 0123, so single values are taken as they were written.
        values, texts = yaml.safe_load(content) or {}, yaml.load(content, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its message would quote the line, and any key there
        mark = getattr(error, "problem_mark", None)
        raise OptionError(f"{path} is not valid YAML{f' in line {mark.line + 1}' if mark else ''}") from None
    if not isinstance(values, dict):
        raise OptionError(f"{path} must map options to values, as in `port: 8000`")
    listed, written = values.pop("models", None) or [], texts.get("models") or []
    if not isinstance(listed, list):
        raise OptionError(f"models in {path} must be a list")
    models = [
        _read_mapping(flags, value, text, path) if isinstance(value, dict) else {"model": str(text)}
        for value, text in zip(listed, written, strict=True)
    ]
    return ConfigFile(_read_mapping(flags, values, texts, path), models)


def _read_mapping(flags: Mapping[str, Flag], values: Json, texts: Json, path: str) -> Json:
    names = {_as_name(other): name for name, flag in flags.items() for other in (name, *flag.others.split())}
    options = {}
    for key, value in values.items():
        given = _as_name(str(key))
        is_negated = given not in names and given.startswith("no_")
        flag = flags.get(names.get(given.removeprefix("no_") if is_negated else given, ""))
        if flag is None or flag.name == "config" or (is_negated and flag.kind is not bool):
            raise OptionError(f"{key} in {path} is not an option of this command{suggest(given, names)}")
        if value is not None:
            read = _read(flag, _as_words(flag, value, texts.get(key, value)), f"{key} in {path}")
            if read is not False or not is_negated:
                options[flag.name] = not read if is_negated else read
    return options


def _as_name(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _as_words(flag: Flag, value: Any, text: Any) -> list[str]:
    if isinstance(value, dict):
        is_pairs = flag.kind == dict[str, str]
        return [f"{name}={path}" for name, path in text.items()] if is_pairs else [json.dumps(value, default=str)]
    if isinstance(value, list):
        return [json.dumps(each, default=str) if isinstance(each, dict | list) else str(each) for each in text]
    return [str(text)]


def _read(flag: Flag, words: list[str], source: str) -> Any:
    try:
        if flag.nargs in (None, 0) and len(words) != 1:
            raise ValueError("takes one value")
        return flag.read(words)
    except ValueError as error:
        raise OptionError(f"{source}: {error}") from None
