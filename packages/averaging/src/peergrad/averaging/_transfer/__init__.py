"""State transfer: one version of a state, from several donors at once, whole or not at all.

A downloader opens a stream to each donor and asks. The donor answers with a manifest, which has a
hash for each chunk, and then sends the chunks that it is asked for. Donors may be slow, die or be
broken, and every chunk is checked. They are trusted not to lie in a manifest.
"""
