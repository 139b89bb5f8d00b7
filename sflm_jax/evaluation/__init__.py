"""Metrics: validation loss, Sudoku, GSM8K and generative perplexity."""
