"""From the images that users send to the pixels and tokens that a model takes."""
