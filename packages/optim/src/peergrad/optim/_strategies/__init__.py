"""The strategies: their public settings, and the `Work` behind each."""
