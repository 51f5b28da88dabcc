"""Where a run's weights come from, where its blocks go, and the processes that share it."""
