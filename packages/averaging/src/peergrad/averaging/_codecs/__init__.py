"""How values travel: the codecs, the ways to choose among them, and error feedback."""
