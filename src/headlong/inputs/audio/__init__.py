"""Speech: from an audio file to features, and from features to a timed transcript."""
