"""Explanations on request, from the samples that a prediction was made from."""
