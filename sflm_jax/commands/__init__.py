"""Configs and flags to settings, and the modes of the command line."""
