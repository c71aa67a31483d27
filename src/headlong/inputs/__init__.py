"""From what users send to tokens and features, and back."""

from headlong.types.requests import ExplicitEncoderDecoderPrompt, TextPrompt, TokensPrompt
from headlong.types.requests import Prompt as PromptType

__all__ = ["ExplicitEncoderDecoderPrompt", "PromptType", "TextPrompt", "TokensPrompt"]
