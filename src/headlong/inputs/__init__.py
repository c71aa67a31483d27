"""From what users send to tokens and features, and back."""

from headlong.types.requests import EmbedsPrompt, ExplicitEncoderDecoderPrompt, TextPrompt, TokensPrompt
from headlong.types.requests import Prompt as PromptType

__all__ = ["EmbedsPrompt", "ExplicitEncoderDecoderPrompt", "PromptType", "TextPrompt", "TokensPrompt"]
