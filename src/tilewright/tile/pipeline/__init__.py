"""Scheduled programs: a tile program shared between a producer and its consumers, with every wait spelt out."""
