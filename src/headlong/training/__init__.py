"""Trains a learned drafter for a model, on text that the model writes itself."""
