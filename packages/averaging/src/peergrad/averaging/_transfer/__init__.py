"""State transfer lives here. It fetches one version of a state, from several donors at once.

A downloader opens a stream to each donor and asks. The donor answers with a manifest, which has a
hash for each chunk, and then sends the chunks that it is asked for. Donors may be slow, die or be
broken, and every chunk is checked, so a state arrives whole or not at all. They are trusted not to
lie in a manifest.

`_server` is the donor's side. On the other, a `Download` has a `DonorPool` of `DonorClient`s, each
of which runs a `ChunkFetcher`. All belong to the node's loop, while hashing, copying and the
`StateAssembler` run on worker threads. It needs only tensors and codecs, and nothing of rounds.
"""
