"""Prompts with their answers, and the grading of GSM8K."""
