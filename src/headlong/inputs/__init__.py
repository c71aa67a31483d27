"""From what users send to tokens and features, and back."""
