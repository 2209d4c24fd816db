"""These modules turn what the monitor hears into a state, a report and a time series."""
