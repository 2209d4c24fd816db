"""The inner loops say what batches do between rounds, and how an update reaches the model.

Batches either add up to a mean gradient, or are local steps. This is where a strategy meets ranks,
shards and the scheduler, so that it need know none of them. It belongs to the training thread.
"""
