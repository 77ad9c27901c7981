"""Measuring a speculator, and showing what was measured."""
