"""Models, data and assertions that several test modules use."""
