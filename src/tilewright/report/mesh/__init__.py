"""Views of a mapping onto a Tenstorrent mesh."""
