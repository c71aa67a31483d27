"""Trains a learned drafter for speculative decoding, on text that the target model generates."""
