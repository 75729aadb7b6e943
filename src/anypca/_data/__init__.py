"""The data: where its rows come from, their statistics, and the centred matrix as products."""
