"""Reading a chat template."""

import os

from headlong.inputs.text.chat import read_given_template


def load_chat_template(chat_template: str | os.PathLike[str] | None) -> str | None:
    """The text for `LLM.chat`, from a file's path or from the text itself."""
    return None if chat_template is None else read_given_template(os.fspath(chat_template))
