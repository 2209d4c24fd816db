"""The core calls a strategy only through `StrategyRunner`, which holds it to the contract."""
