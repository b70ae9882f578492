"""Remove whole heads, feed-forward units and hidden directions, so that the model is truly smaller."""
