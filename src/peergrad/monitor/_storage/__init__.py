"""These modules keep the checkpoints and the charts in the monitor's folder."""
