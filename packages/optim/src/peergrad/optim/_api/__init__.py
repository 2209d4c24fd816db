"""The objects that users hold live here, with the blocking calls behind them.

They run on the user's thread, check arguments, and hand each call to the step's driver.
"""
