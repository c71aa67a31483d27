"""The ops that models are written against, and their three back ends."""
